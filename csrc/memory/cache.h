/* The reference-counted pages that sequences share. A recurrent state is a page too, of a pool of its own. */
#pragma once

#include "base/allocate.h"
#include "memory/layout.h"

enum { STATE_POOL = MAX_POOLS };

struct page {
    char *data;
    int pool, references;
    struct page *next_free;
};

struct pyllm_cache {
    pyllm_type type;
    struct memory_layout layout;
    size_t used_bytes, held_bytes, max_bytes; /* free pages are held too, until they are discarded */
    struct page *free_pages[STATE_POOL + 1], *discarded_pages[STATE_POOL + 1];
    const float *empty_state; /* zeros */
    struct arena page_data, page_records;
};

pyllm_status cache_create(const struct memory_layout *layout, pyllm_type type, size_t max_bytes, pyllm_cache **cache);

size_t page_bytes(const pyllm_cache *cache, int pool);
pyllm_status take_page(pyllm_cache *cache, int pool, struct page **page);

/* These two pass over a NULL page. */
struct page *share_page(struct page *page);
void release_page(pyllm_cache *cache, struct page *page);

/* A sequence of `length` tokens needs the pages of a pool from this one up to page_end(). */
INLINE int first_needed_page(const pyllm_cache *cache, int pool, int32_t length) {
    int32_t kept = cache->layout.pools[pool].kept;
    return kept ? larger(0, length - kept) / PAGE_TOKENS : divide_up(length, PAGE_TOKENS);
}

INLINE int page_end(int32_t length) { return divide_up(length, PAGE_TOKENS); }
