/* The memory of one sequence, and how a step changes it: reserve, compute, then commit or undo. */
#pragma once

#include "memory/cache.h"

/* Half the range of a position, so that kernels can add spans and tiles to one. */
enum { MAX_SEQUENCE_TOKENS = 1 << 30 };

struct page_table {
    struct page **pages; /* by position / PAGE_TOKENS; only those from `first` to `end` are held */
    int first, end, capacity;
    int32_t floor;         /* after a shift or a restore, a window may have no positions before this one */
    struct page *replaced; /* until the step commits: the shared last page, whose copy the step writes to */
};

struct checkpoint {
    int32_t length;
    struct page *state;
};

struct pyllm_sequence {
    pyllm_cache *cache;
    int32_t length;
    int32_t floor_length; /* when the floors were set */
    struct page_table tables[MAX_POOLS];
    struct page *state; /* a step only reads it */
    /* The states from the start of the latest step and from its marks, in order. These, and the pages that it left
     * behind a window, stay so that it can be taken back. The next step lets go of them, even if it then fails. */
    struct checkpoint *checkpoints;
    int checkpoint_count, checkpoint_capacity;
    pyllm_sequence *source;
    bool in_step;
};

#define EACH_POOL(pool, sequence) for (int pool = 0; pool < (sequence)->cache->layout.pool_count; pool++)

/* The earliest position of a pool that the next token can see. */
INLINE int32_t earliest_position(const pyllm_sequence *sequence, int pool) {
    return larger(sequence->tables[pool].floor, sequence->length - sequence->cache->layout.pools[pool].kept);
}

pyllm_status reserve_table(struct page_table *table, int end);

/* Makes the next `count` positions writable. Whether or not that succeeds, commit them, or 0 to undo it. */
pyllm_status sequence_reserve(pyllm_sequence *sequence, int32_t count);
/* In a cache with states, the step then needs one for each mark and one for its end, in order. */
pyllm_status sequence_reserve_state(pyllm_sequence *sequence, int32_t length, struct page **state);
void sequence_commit(pyllm_sequence *sequence, int32_t count);

/* Gives an empty sequence unwritten pages, from each pool's floor on. Rewind it to 0 if that fails. */
pyllm_status sequence_allocate(pyllm_sequence *sequence, int32_t length, const int32_t floors[MAX_POOLS]);
