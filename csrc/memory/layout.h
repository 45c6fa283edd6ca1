/* What a graph keeps for each sequence: pages of keys and values, and a recurrent state. */
#pragma once

#include "memory/page.h"
#include "pyllm.h"

/* A recurrent state is a page too, of a pool of its own. */
enum { MAX_POOLS = 8, STATE_POOL = MAX_POOLS };

/* A scan's state is [heads, groups, size, STATE_GROUP] floats, so that one task's part is contiguous. */
enum { STATE_GROUP = 32 };

struct memory_layout {
    /* Layers share pages if they keep as many of the latest positions, so that all let go of a page together. */
    struct pool_layout {
        int32_t kept;
        struct extent parts[PYLLM_MAX_DEVICES]; /* a page has a part on each device that has any of its layers */
    } pools[MAX_POOLS];
    int pool_count;
    int64_t state_floats[PYLLM_MAX_DEVICES];
    bool has_latents;
    int32_t block; /* see pyllm_graph_block() */
};

/* Finds the layer its pool and its offset. */
pyllm_status layout_add_layer(struct memory_layout *layout, struct cache_layer *layer);

/* Finds room for a state. */
pyllm_status layout_add_state(struct memory_layout *layout, int device, int64_t floats, int64_t *offset);

/* Notes that tokens see ahead within blocks of this many. */
void layout_add_block(struct memory_layout *layout, int32_t block);

bool layouts_agree(const struct memory_layout *a, const struct memory_layout *b);

size_t part_bytes(const struct memory_layout *layout, pyllm_cache_type type, int pool, int device);

INLINE int page_end(int32_t length) { return divide_up(length, PAGE_TOKENS); }

/* A sequence of `length` tokens needs the pages of a pool from this one up to page_end(). */
INLINE int first_needed_page(const struct memory_layout *layout, int pool, int32_t length) {
    int32_t kept = layout->pools[pool].kept;
    return kept ? larger(0, (int64_t)length - kept) / PAGE_TOKENS : page_end(length);
}

INLINE int pages_needed(const struct memory_layout *layout, int pool, int32_t length) {
    return length <= 0 ? 0 : pool == STATE_POOL ? 1 : page_end(length) - first_needed_page(layout, pool, length);
}
