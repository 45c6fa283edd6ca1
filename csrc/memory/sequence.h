/* The memory of one sequence, and how a step changes it: reserve, compute, then commit or undo. */
#pragma once

#include "memory/cache.h"

struct page_table {
    struct page **pages; /* by position / PAGE_TOKENS; only those from `first` to `end` are held */
    int first, end, capacity;
    struct page *replaced; /* until the step commits: the shared last page, whose copy the step writes to */
};

struct pyllm_sequence {
    pyllm_cache *cache;
    int32_t length;
    struct page_table tables[MAX_POOLS];
    struct page *state, *next_state; /* a step reads one, and writes all of the other */
    /* These, and the pages that the latest step left behind a window, stay so that it can be taken back. The next
     * step makes room by letting go of them, even if it then fails. */
    struct page *previous_state;
    int32_t previous_length;
    pyllm_sequence *source;
    bool in_step;
};

/* Makes the next `count` positions writable. Whether or not that succeeds, commit them, or 0 to undo it. */
pyllm_status sequence_reserve(pyllm_sequence *sequence, int32_t count);
void sequence_commit(pyllm_sequence *sequence, int32_t count);
