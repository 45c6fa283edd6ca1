/* A GPU's driver rounds large allocations up to 2 MB, which could waste half a cache. So pages are cut from slabs. */
#pragma once

#include "base/gpu.h"

/* Parts of one size on one GPU. It starts zeroed, and holds nothing once every part has been given back. */
struct slabs {
    struct slab *first;
};

pyllm_status take_part(struct slabs *slabs, struct queue *queue, size_t bytes, char **part);
void give_part_back(struct slabs *slabs, struct queue *queue, size_t bytes, char *part);
