/* Large blocks of memory. Small ones come from malloc. */
#pragma once

#include "base/common.h"

/* Zeroed, page-aligned memory that costs nothing until it is touched, in huge pages where the system has them. */
void *region_allocate(size_t bytes);
void region_free(void *region, size_t bytes);

/* Gives the whole pages within part of a region back to the system. They can be written again. */
void region_discard(char *start, size_t bytes);

/* Lays many blocks end to end in a few regions, so that small ones share huge pages too. A zeroed arena is empty. */
struct arena {
    struct arena_chunk *newest;
};

/* Zeroed and aligned to a cache line, or NULL. */
void *arena_allocate(struct arena *arena, size_t bytes);
void arena_free(struct arena *arena);

/* Returns `items`, moved if need be to hold `count` of them, or NULL with `items` and `capacity` as they were. */
void *array_reserve(void *items, int *capacity, int count, size_t item_bytes);
