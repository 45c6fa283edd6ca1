/* The reference-counted pages that sequences share. */
#pragma once

#include "base/allocate.h"
#include "memory/layout.h"
#include "memory/slabs.h"

struct page {
    int pool, references;
    bool is_counted; /* only within pyllm_sequences_bytes() */
    struct page *next_free;
    char *parts[PYLLM_MAX_DEVICES];
};

struct pyllm_cache {
    pyllm_cache_type type;
    struct memory_layout layout;
    const struct queues *queues;              /* NULL if it is all on the CPU */
    size_t page_bytes[STATE_POOL + 1];        /* on all devices together */
    size_t used_bytes, held_bytes, max_bytes; /* free pages are held too, until they are discarded */
    struct page *free_pages[STATE_POOL + 1], *discarded_pages[STATE_POOL + 1];
    const float *empty_state; /* zeros, for the CPU */
    struct arena page_data, page_records;
    struct slabs slabs[STATE_POOL + 1][PYLLM_MAX_DEVICES];
};

pyllm_status cache_create(const struct memory_layout *layout, struct queues *queues, pyllm_cache_type type,
                          size_t max_bytes, pyllm_cache **cache);

pyllm_status take_page(pyllm_cache *cache, int pool, struct page **page);
pyllm_status copy_page(const pyllm_cache *cache, struct page *target, const struct page *source);

/* These two pass over a NULL page. */
struct page *share_page(struct page *page);
void release_page(pyllm_cache *cache, struct page *page);
