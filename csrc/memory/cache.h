/* Sequences, and the pool of reference-counted pages that they share. */
#pragma once

#include "base/allocate.h"
#include "memory/page.h"
#include "pyllm.h"

struct page {
    char *data;
    int references;
    struct page *next_free;
};

struct pyllm_cache {
    pyllm_type type;
    size_t page_bytes, max_bytes;
    int64_t used_pages;
    struct page *free_pages;
    struct arena page_data, page_records;
};

struct pyllm_sequence {
    pyllm_cache *cache;
    int32_t length;
    struct page **pages;
    int page_count, page_capacity;

    /* Until the step commits. */
    bool in_step;
    struct page *replaced; /* the shared last page, whose copy the step writes to */
};

pyllm_status cache_create(int64_t page_elements, pyllm_type type, size_t max_bytes, pyllm_cache **cache);

/* Makes the next `count` positions writable. Whether or not that succeeds, commit them, or 0 to undo it. */
pyllm_status sequence_reserve(pyllm_sequence *sequence, int32_t count);
void sequence_commit(pyllm_sequence *sequence, int32_t count);
