#include "memory/cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "quant/format.h"

pyllm_status cache_create(int64_t page_elements, pyllm_type type, size_t max_bytes, pyllm_cache **result) {
    if (type != PYLLM_F16 && type != PYLLM_F32)
        return FAIL(PYLLM_UNSUPPORTED, "the cache holds F16 or F32");
    pyllm_cache *cache = calloc(1, sizeof *cache);
    if (!cache)
        return FAIL_NO_MEMORY("a cache");
    cache->type = type;
    cache->page_bytes = pyllm_row_bytes(type, page_elements);
    cache->max_bytes = max_bytes;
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

size_t pyllm_cache_used_bytes(const pyllm_cache *cache) { return cache->used_pages * cache->page_bytes; }

size_t pyllm_cache_bytes_for(const pyllm_cache *cache, int32_t length) {
    return divide_up(larger(length, 0), PAGE_TOKENS) * cache->page_bytes;
}

static pyllm_status take_page(pyllm_cache *cache, struct page **result) {
    if (pyllm_cache_used_bytes(cache) + cache->page_bytes > cache->max_bytes)
        return FAIL(PYLLM_CACHE_FULL, "the cache is full: cache_bytes is %zu, %zu are in use, and a page takes %zu",
                    cache->max_bytes, pyllm_cache_used_bytes(cache), cache->page_bytes);
    struct page *page = cache->free_pages;
    if (page)
        cache->free_pages = page->next_free;
    else if (!(page = arena_allocate(&cache->page_records, sizeof *page)) ||
             !(page->data = arena_allocate(&cache->page_data, cache->page_bytes)))
        return FAIL_NO_MEMORY("a page of the cache");
    page->references = 1;
    cache->used_pages++;
    *result = page;
    return PYLLM_OK;
}

static void release_page(pyllm_cache *cache, struct page *page) {
    if (--page->references > 0)
        return;
    page->next_free = cache->free_pages;
    cache->free_pages = page;
    cache->used_pages--;
}

static pyllm_status reserve_page_table(pyllm_sequence *sequence, int count) {
    struct page **pages = array_reserve(sequence->pages, &sequence->page_capacity, count, sizeof *pages);
    if (!pages)
        return FAIL_NO_MEMORY("a page table");
    sequence->pages = pages;
    return PYLLM_OK;
}

static void set_length(pyllm_sequence *sequence, int32_t length) {
    sequence->length = length;
    while (sequence->page_count > divide_up(length, PAGE_TOKENS))
        release_page(sequence->cache, sequence->pages[--sequence->page_count]);
}

pyllm_status pyllm_sequence_create(pyllm_cache *cache, pyllm_sequence **sequence) {
    if (!(*sequence = calloc(1, sizeof **sequence)))
        return FAIL_NO_MEMORY("a sequence");
    (*sequence)->cache = cache;
    return PYLLM_OK;
}

void pyllm_sequence_free(pyllm_sequence *sequence) {
    if (!sequence)
        return;
    set_length(sequence, 0);
    free(sequence->pages);
    free(sequence);
}

int32_t pyllm_sequence_length(const pyllm_sequence *sequence) { return sequence->length; }

pyllm_status pyllm_sequence_fork(const pyllm_sequence *source, pyllm_sequence **result) {
    REQUIRE(!source->in_step, "cannot fork a sequence during its step");
    pyllm_sequence *copy;
    TRY(pyllm_sequence_create(source->cache, &copy));
    pyllm_status status = reserve_page_table(copy, source->page_count);
    if (status != PYLLM_OK) {
        pyllm_sequence_free(copy);
        return status;
    }
    for (; copy->page_count < source->page_count; copy->page_count++) {
        copy->pages[copy->page_count] = source->pages[copy->page_count];
        copy->pages[copy->page_count]->references++;
    }
    copy->length = source->length;
    *result = copy;
    return PYLLM_OK;
}

pyllm_status pyllm_sequence_rewind(pyllm_sequence *sequence, int32_t length) {
    REQUIRE(!sequence->in_step, "cannot rewind a sequence during its step");
    REQUIRE(length >= 0 && length <= sequence->length, "cannot rewind a sequence of %d tokens to %d", sequence->length,
            length);
    set_length(sequence, length);
    return PYLLM_OK;
}

static pyllm_status unshare_last_page(pyllm_sequence *sequence) {
    struct page **last = &sequence->pages[sequence->page_count - 1], *shared = *last;
    if (shared->references == 1)
        return PYLLM_OK;
    TRY(take_page(sequence->cache, last));
    memcpy((*last)->data, shared->data, sequence->cache->page_bytes);
    sequence->replaced = shared;
    return PYLLM_OK;
}

pyllm_status sequence_reserve(pyllm_sequence *sequence, int32_t count) {
    if (count > INT32_MAX - sequence->length)
        return FAIL(PYLLM_CACHE_FULL, "a sequence holds at most %d tokens", INT32_MAX);
    if (sequence->length % PAGE_TOKENS)
        TRY(unshare_last_page(sequence));
    int needed = divide_up(sequence->length + count, PAGE_TOKENS);
    TRY(reserve_page_table(sequence, needed));
    for (; sequence->page_count < needed; sequence->page_count++)
        TRY(take_page(sequence->cache, &sequence->pages[sequence->page_count]));
    return PYLLM_OK;
}

void sequence_commit(pyllm_sequence *sequence, int32_t count) {
    struct page *unneeded = sequence->replaced;
    if (unneeded && count == 0) {
        unneeded = sequence->pages[sequence->length / PAGE_TOKENS];
        sequence->pages[sequence->length / PAGE_TOKENS] = sequence->replaced;
    }
    if (unneeded)
        release_page(sequence->cache, unneeded);
    sequence->replaced = NULL;
    sequence->in_step = false;
    set_length(sequence, sequence->length + count);
}
