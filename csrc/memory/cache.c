#include "memory/cache.h"

#include <stdlib.h>

#include "base/status.h"

pyllm_status cache_create(const struct memory_layout *layout, pyllm_type type, size_t max_bytes, pyllm_cache **result) {
    if (type != PYLLM_F16 && type != PYLLM_F32)
        return FAIL(PYLLM_UNSUPPORTED, "the cache holds F16 or F32");
    pyllm_cache *cache = malloc(sizeof *cache);
    if (!cache)
        return FAIL_NO_MEMORY("a cache");
    *cache = (pyllm_cache){.type = type, .layout = *layout, .max_bytes = max_bytes};
    if (layout->state_floats &&
        !(cache->empty_state = arena_allocate(&cache->page_data, page_bytes(cache, STATE_POOL)))) {
        pyllm_cache_free(cache);
        return FAIL_NO_MEMORY("a recurrent state");
    }
    *result = cache;
    return PYLLM_OK;
}

void pyllm_cache_free(pyllm_cache *cache) {
    if (!cache)
        return;
    arena_free(&cache->page_data);
    arena_free(&cache->page_records);
    free(cache);
}

size_t page_bytes(const pyllm_cache *cache, int pool) {
    if (pool == STATE_POOL)
        return cache->layout.state_floats * sizeof(float);
    return pyllm_row_bytes(cache->type, cache->layout.pools[pool].page_elements);
}

size_t pyllm_cache_used_bytes(const pyllm_cache *cache) { return cache->used_bytes; }

size_t pyllm_cache_bytes_for(const pyllm_cache *cache, int32_t length) {
    if (length <= 0)
        return 0;
    size_t bytes = page_bytes(cache, STATE_POOL);
    for (int pool = 0; pool < cache->layout.pool_count; pool++)
        bytes += (page_end(length) - first_needed_page(cache, pool, length)) * page_bytes(cache, pool);
    return bytes;
}

bool pyllm_cache_forgets(const pyllm_cache *cache) {
    bool forgets = cache->layout.state_floats > 0;
    for (int pool = 0; pool < cache->layout.pool_count; pool++)
        forgets |= cache->layout.pools[pool].kept < INT32_MAX;
    return forgets;
}

static void push(struct page **list, struct page *page) {
    page->next_free = *list;
    *list = page;
}

static struct page *pop(struct page **list) {
    struct page *page = *list;
    if (page)
        *list = page->next_free;
    return page;
}

/* Gives a free page's memory back to the system, and keeps its addresses. */
static void discard(pyllm_cache *cache, struct page *page) {
    size_t bytes = page_bytes(cache, page->pool);
    region_discard(page->data, bytes);
    push(&cache->discarded_pages[page->pool], page);
    cache->held_bytes -= bytes;
}

/* One pool cannot use the free pages of another, so those make way rather than be held on top of the limit. */
static struct page *grow_pool(pyllm_cache *cache, int pool) {
    size_t bytes = page_bytes(cache, pool);
    for (int other = 0; other <= STATE_POOL; other++)
        while (cache->held_bytes + bytes > cache->max_bytes && cache->free_pages[other])
            discard(cache, pop(&cache->free_pages[other]));
    struct page *page = pop(&cache->discarded_pages[pool]);
    if (!page && (!(page = arena_allocate(&cache->page_records, sizeof *page)) ||
                  !(page->data = arena_allocate(&cache->page_data, bytes))))
        return NULL;
    cache->held_bytes += bytes;
    return page;
}

pyllm_status take_page(pyllm_cache *cache, int pool, struct page **result) {
    size_t bytes = page_bytes(cache, pool);
    if (cache->used_bytes + bytes > cache->max_bytes)
        return FAIL(PYLLM_CACHE_FULL, "the cache is full: cache_bytes is %zu, %zu are in use, and a %s takes %zu",
                    cache->max_bytes, cache->used_bytes, pool == STATE_POOL ? "state" : "page", bytes);
    struct page *page = pop(&cache->free_pages[pool]);
    if (!page && !(page = grow_pool(cache, pool)))
        return FAIL_NO_MEMORY("a page of the cache");
    page->pool = pool;
    page->references = 1;
    cache->used_bytes += bytes;
    *result = page;
    return PYLLM_OK;
}

struct page *share_page(struct page *page) {
    if (page)
        page->references++;
    return page;
}

void release_page(pyllm_cache *cache, struct page *page) {
    if (!page || --page->references > 0)
        return;
    push(&cache->free_pages[page->pool], page);
    cache->used_bytes -= page_bytes(cache, page->pool);
}
