/* What a graph keeps for each sequence: pages of keys and values, and a recurrent state. */
#pragma once

#include "memory/page.h"
#include "pyllm.h"

enum { MAX_POOLS = 8 };

/* A scan's state is [heads, groups, size, STATE_GROUP] floats, so that one task's part is contiguous. */
enum { STATE_GROUP = 32 };

struct memory_layout {
    /* Layers share pages if they keep as many of the latest positions, so that all let go of a page together. */
    struct pool_layout {
        int32_t kept;
        int64_t page_elements;
    } pools[MAX_POOLS];
    int pool_count;
    int64_t state_floats;
    int32_t block; /* see pyllm_graph_block() */
};

/* Finds the layer its pool and its offset. */
pyllm_status layout_add_layer(struct memory_layout *layout, struct cache_layer *layer);

/* Finds room for a state. */
pyllm_status layout_add_state(struct memory_layout *layout, int64_t floats, int64_t *offset);

/* Notes that tokens see ahead within blocks of this many. */
void layout_add_block(struct memory_layout *layout, int32_t block);

bool layouts_agree(const struct memory_layout *a, const struct memory_layout *b);
