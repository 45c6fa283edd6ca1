#include "memory/sequence.h"

#include <stdlib.h>

#include "base/status.h"

#define EACH_POOL(pool, sequence) for (int pool = 0; pool < (sequence)->cache->layout.pool_count; pool++)

static pyllm_status make_room(struct page_table *table, int end) {
    struct page **pages = array_reserve(table->pages, &table->capacity, end, sizeof *pages);
    if (!pages)
        return FAIL_NO_MEMORY("a page table");
    table->pages = pages;
    return PYLLM_OK;
}

static void drop_page(pyllm_cache *cache, struct page **page) {
    release_page(cache, *page);
    *page = NULL;
}

static void set_length(pyllm_sequence *sequence, int32_t length) {
    pyllm_cache *cache = sequence->cache;
    EACH_POOL(pool, sequence) {
        struct page_table *table = &sequence->tables[pool];
        while (table->end > larger(table->first, page_end(length)))
            release_page(cache, table->pages[--table->end]);
    }
    if (length < sequence->length) {
        drop_page(cache, &sequence->state);
        sequence->state = sequence->previous_state;
        sequence->previous_state = NULL;
    }
    if (length == 0)
        drop_page(cache, &sequence->state);
    sequence->length = length;
}

static void drop_earlier_pages(pyllm_sequence *sequence, int pool) {
    struct page_table *table = &sequence->tables[pool];
    while (table->first < smaller(table->end, first_needed_page(&sequence->cache->layout, pool, sequence->length)))
        release_page(sequence->cache, table->pages[table->first++]);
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
    EACH_POOL(pool, sequence) { free(sequence->tables[pool].pages); }
    pyllm_sequence_free(sequence->source);
    free(sequence);
}

int32_t pyllm_sequence_length(const pyllm_sequence *sequence) { return sequence->length; }

static pyllm_status share_all(const pyllm_sequence *original, pyllm_sequence *copy) {
    EACH_POOL(pool, original) {
        const struct page_table *from = &original->tables[pool];
        struct page_table *to = &copy->tables[pool];
        TRY(make_room(to, from->end));
        to->first = larger(from->first, first_needed_page(&original->cache->layout, pool, original->length));
        for (to->end = to->first; to->end < from->end; to->end++)
            to->pages[to->end] = share_page(from->pages[to->end]);
    }
    copy->state = share_page(original->state);
    copy->length = original->length;
    return original->source ? pyllm_sequence_fork(original->source, &copy->source) : PYLLM_OK;
}

pyllm_status pyllm_sequence_fork(const pyllm_sequence *source, pyllm_sequence **result) {
    REQUIRE(!source->in_step, "cannot fork a sequence during its step");
    pyllm_sequence *copy;
    TRY(pyllm_sequence_create(source->cache, &copy));
    pyllm_status status = share_all(source, copy);
    if (status == PYLLM_OK)
        *result = copy;
    else
        pyllm_sequence_free(copy);
    return status;
}

pyllm_status pyllm_sequence_swap(pyllm_sequence *first, pyllm_sequence *second) {
    REQUIRE(!first->in_step && !second->in_step, "cannot swap a sequence during its step");
    REQUIRE(first->cache == second->cache, "cannot swap sequences of different caches");
    pyllm_sequence held = *first;
    *first = *second;
    *second = held;
    return PYLLM_OK;
}

pyllm_status pyllm_sequence_attach(pyllm_sequence *sequence, const pyllm_sequence *source) {
    REQUIRE(!sequence->in_step && sequence->length == 0, "only an empty sequence can be given a source");
    REQUIRE(source->length > 0 && !source->source, "a source must have tokens, and no source of its own");
    REQUIRE(source->cache->type == sequence->cache->type, "a source's cache must be of the same type");
    pyllm_sequence *fork;
    TRY(pyllm_sequence_fork(source, &fork));
    pyllm_sequence_free(sequence->source);
    sequence->source = fork;
    return PYLLM_OK;
}

bool pyllm_sequence_can_rewind(const pyllm_sequence *sequence, int32_t length) {
    if (length == 0 || length == sequence->length)
        return true;
    /* What is kept of a block's first tokens depends on its last ones. */
    bool can = length > 0 && length < sequence->length && length % sequence->cache->layout.block == 0;
    if (sequence->state)
        can &= sequence->previous_state && length == sequence->previous_length;
    EACH_POOL(pool, sequence) {
        int first = first_needed_page(&sequence->cache->layout, pool, length);
        can &= first >= sequence->tables[pool].first || first == page_end(length);
    }
    return can;
}

pyllm_status pyllm_sequence_rewind(pyllm_sequence *sequence, int32_t length) {
    REQUIRE(!sequence->in_step, "cannot rewind a sequence during its step");
    REQUIRE(pyllm_sequence_can_rewind(sequence, length), "cannot rewind a sequence of %d tokens to %d%s",
            sequence->length, length, length < 0 || length > sequence->length ? "" : " without computing it again");
    set_length(sequence, length);
    return PYLLM_OK;
}

static pyllm_status reserve_pages(pyllm_cache *cache, int pool, struct page_table *table, int32_t length, int end) {
    int current = length / PAGE_TOKENS;
    TRY(make_room(table, end));
    if (table->first == table->end)
        table->first = table->end = current;
    if (current < table->end && table->pages[current]->references > 1) {
        struct page *shared = table->pages[current];
        TRY(take_page(cache, pool, &table->pages[current]));
        table->replaced = shared;
        TRY(copy_page(cache, table->pages[current], shared));
    }
    for (; table->end < end; table->end++)
        TRY(take_page(cache, pool, &table->pages[table->end]));
    return PYLLM_OK;
}

pyllm_status sequence_reserve(pyllm_sequence *sequence, int32_t count) {
    pyllm_cache *cache = sequence->cache;
    if (count > INT32_MAX - sequence->length)
        return FAIL(PYLLM_CACHE_FULL, "a sequence holds at most %d tokens", INT32_MAX);
    drop_page(cache, &sequence->previous_state);
    EACH_POOL(pool, sequence) { drop_earlier_pages(sequence, pool); }
    EACH_POOL(pool, sequence) {
        TRY(reserve_pages(cache, pool, &sequence->tables[pool], sequence->length, page_end(sequence->length + count)));
    }
    return cache->page_bytes[STATE_POOL] ? take_page(cache, STATE_POOL, &sequence->next_state) : PYLLM_OK;
}

void sequence_commit(pyllm_sequence *sequence, int32_t count) {
    pyllm_cache *cache = sequence->cache;
    EACH_POOL(pool, sequence) {
        struct page_table *table = &sequence->tables[pool];
        if (table->replaced && count == 0) {
            release_page(cache, table->pages[sequence->length / PAGE_TOKENS]);
            table->pages[sequence->length / PAGE_TOKENS] = share_page(table->replaced);
        }
        drop_page(cache, &table->replaced);
    }
    if (count > 0) {
        sequence->previous_length = sequence->length;
        sequence->previous_state = sequence->state;
        sequence->state = share_page(sequence->next_state);
    }
    drop_page(cache, &sequence->next_state);
    sequence->in_step = false;
    set_length(sequence, sequence->length + count);
    EACH_POOL(pool, sequence) {
        if (!cache->layout.pools[pool].kept)
            drop_earlier_pages(sequence, pool);
    }
}
