#include "memory/sequence.h"

#include <stdlib.h>

#include "base/status.h"

pyllm_status reserve_table(struct page_table *table, int end) {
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

static void drop_checkpoints_from(pyllm_sequence *sequence, int32_t length) {
    while (sequence->checkpoint_count && sequence->checkpoints[sequence->checkpoint_count - 1].length >= length)
        release_page(sequence->cache, sequence->checkpoints[--sequence->checkpoint_count].state);
}

static struct page *state_at(const pyllm_sequence *sequence, int32_t length) {
    for (int index = 0; index < sequence->checkpoint_count; index++)
        if (sequence->checkpoints[index].length == length)
            return sequence->checkpoints[index].state;
    return length == sequence->length ? sequence->state : NULL;
}

static void set_length(pyllm_sequence *sequence, int32_t length) {
    pyllm_cache *cache = sequence->cache;
    EACH_POOL(pool, sequence) {
        struct page_table *table = &sequence->tables[pool];
        while (table->end > larger(table->first, page_end(length)))
            release_page(cache, table->pages[--table->end]);
        table->floor = length ? table->floor : 0;
    }
    struct page *state = share_page(state_at(sequence, length));
    release_page(cache, sequence->state);
    sequence->state = state;
    drop_checkpoints_from(sequence, length);
    sequence->length = length;
}

static int first_page_for(const pyllm_sequence *sequence, int pool, int32_t length) {
    return larger(first_needed_page(&sequence->cache->layout, pool, length),
                  sequence->tables[pool].floor / PAGE_TOKENS);
}

static void drop_earlier_pages(pyllm_sequence *sequence, int pool) {
    struct page_table *table = &sequence->tables[pool];
    while (table->first < smaller(table->end, first_page_for(sequence, pool, sequence->length)))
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
    free(sequence->checkpoints);
    free(sequence);
}

int32_t pyllm_sequence_length(const pyllm_sequence *sequence) { return sequence->length; }

const pyllm_sequence *pyllm_sequence_source(const pyllm_sequence *sequence) { return sequence->source; }

/* Returns the size of a page that it changed. */
static size_t set_counted(const pyllm_cache *cache, struct page *page, bool is_counted) {
    if (!page || page->is_counted == is_counted)
        return 0;
    page->is_counted = is_counted;
    return cache->page_bytes[page->pool];
}

static size_t set_all_counted(pyllm_sequence *const *sequences, int count, bool is_counted) {
    size_t bytes = 0;
    for (pyllm_sequence *const *each = sequences; each < sequences + count; each++) {
        const pyllm_sequence *sequence = *each;
        EACH_POOL(pool, sequence) {
            for (int index = sequence->tables[pool].first; index < sequence->tables[pool].end; index++)
                bytes += set_counted(sequence->cache, sequence->tables[pool].pages[index], is_counted);
        }
        bytes += set_counted(sequence->cache, sequence->state, is_counted);
        for (int index = 0; index < sequence->checkpoint_count; index++)
            bytes += set_counted(sequence->cache, sequence->checkpoints[index].state, is_counted);
    }
    return bytes;
}

size_t pyllm_sequences_bytes(pyllm_sequence *const *sequences, int count) {
    set_all_counted(sequences, count, true);
    return set_all_counted(sequences, count, false);
}

static pyllm_status share_prefix(const pyllm_sequence *original, int32_t length, pyllm_sequence *copy) {
    for (int pool = 0; length && pool < original->cache->layout.pool_count; pool++) {
        const struct page_table *from = &original->tables[pool];
        struct page_table *to = &copy->tables[pool];
        TRY(reserve_table(to, page_end(length)));
        to->floor = from->floor;
        to->first = larger(from->first, first_page_for(original, pool, length));
        for (to->end = to->first; to->end < smaller(from->end, page_end(length)); to->end++)
            to->pages[to->end] = share_page(from->pages[to->end]);
    }
    copy->state = share_page(state_at(original, length));
    copy->length = length;
    copy->floor_length = original->floor_length;
    const pyllm_sequence *source = original->source;
    return source ? pyllm_sequence_fork(source, source->length, &copy->source) : PYLLM_OK;
}

static pyllm_status check_rewind(const pyllm_sequence *sequence, int32_t length) {
    REQUIRE(pyllm_sequence_can_rewind(sequence, length), "cannot rewind a sequence of %d tokens to %d%s",
            sequence->length, length, length < 0 || length > sequence->length ? "" : " without computing it again");
    return PYLLM_OK;
}

pyllm_status pyllm_sequence_fork(const pyllm_sequence *original, int32_t length, pyllm_sequence **result) {
    REQUIRE(!original->in_step, "cannot fork a sequence during its step");
    TRY(check_rewind(original, length));
    pyllm_sequence *copy;
    TRY(pyllm_sequence_create(original->cache, &copy));
    pyllm_status status = share_prefix(original, length, copy);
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
    pyllm_cache_type own = sequence->cache->type, theirs = source->cache->type;
    REQUIRE(own.keys == theirs.keys && own.values == theirs.values, "a source's cache must be of the same type");
    pyllm_sequence *fork;
    TRY(pyllm_sequence_fork(source, source->length, &fork));
    pyllm_sequence_free(sequence->source);
    sequence->source = fork;
    return PYLLM_OK;
}

bool pyllm_sequence_can_rewind(const pyllm_sequence *sequence, int32_t length) {
    if (length == 0 || length == sequence->length)
        return true;
    /* What is kept of a block's first tokens depends on its last ones. */
    bool can = length > 0 && length < sequence->length && length % sequence->cache->layout.block == 0;
    can &= !sequence->state || state_at(sequence, length);
    EACH_POOL(pool, sequence) {
        const struct page_table *table = &sequence->tables[pool];
        int first = first_page_for(sequence, pool, length);
        can &= first >= table->first || first == page_end(length);
        can &= !table->floor || length >= sequence->floor_length;
    }
    return can;
}

pyllm_status pyllm_sequence_rewind(pyllm_sequence *sequence, int32_t length) {
    REQUIRE(!sequence->in_step, "cannot rewind a sequence during its step");
    TRY(check_rewind(sequence, length));
    set_length(sequence, length);
    return PYLLM_OK;
}

static pyllm_status reserve_pages(pyllm_cache *cache, int pool, struct page_table *table, int32_t length, int end) {
    int current = length / PAGE_TOKENS;
    TRY(reserve_table(table, end));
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

static pyllm_status add_checkpoint(pyllm_sequence *sequence, int32_t length, struct page ***state) {
    struct checkpoint *all = array_reserve(sequence->checkpoints, &sequence->checkpoint_capacity,
                                           sequence->checkpoint_count + 1, sizeof *all);
    if (!all)
        return FAIL_NO_MEMORY("a list of states");
    sequence->checkpoints = all;
    all[sequence->checkpoint_count] = (struct checkpoint){length, NULL};
    *state = &all[sequence->checkpoint_count++].state;
    return PYLLM_OK;
}

pyllm_status sequence_reserve(pyllm_sequence *sequence, int32_t count) {
    pyllm_cache *cache = sequence->cache;
    if (count > MAX_SEQUENCE_TOKENS - sequence->length)
        return FAIL(PYLLM_CACHE_FULL, "a sequence holds at most %d tokens", MAX_SEQUENCE_TOKENS);
    drop_checkpoints_from(sequence, 0);
    EACH_POOL(pool, sequence) { drop_earlier_pages(sequence, pool); }
    EACH_POOL(pool, sequence) {
        TRY(reserve_pages(cache, pool, &sequence->tables[pool], sequence->length, page_end(sequence->length + count)));
    }
    if (sequence->state) {
        struct page **start;
        TRY(add_checkpoint(sequence, sequence->length, &start));
        *start = share_page(sequence->state);
    }
    return PYLLM_OK;
}

pyllm_status sequence_reserve_state(pyllm_sequence *sequence, int32_t length, struct page **state) {
    struct page **own;
    TRY(add_checkpoint(sequence, length, &own));
    TRY(take_page(sequence->cache, STATE_POOL, own));
    *state = *own;
    return PYLLM_OK;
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
    sequence->in_step = false;
    set_length(sequence, sequence->length + count);
    EACH_POOL(pool, sequence) {
        if (!cache->layout.pools[pool].kept)
            drop_earlier_pages(sequence, pool);
    }
}

pyllm_status sequence_allocate(pyllm_sequence *sequence, int32_t length, const int32_t floors[MAX_POOLS]) {
    pyllm_cache *cache = sequence->cache;
    sequence->length = sequence->floor_length = length;
    EACH_POOL(pool, sequence) {
        struct page_table *table = &sequence->tables[pool];
        table->floor = floors[pool];
        int first = first_page_for(sequence, pool, length);
        if (first < page_end(length))
            TRY(reserve_pages(cache, pool, table, first * PAGE_TOKENS, page_end(length)));
    }
    return length && cache->page_bytes[STATE_POOL] ? take_page(cache, STATE_POOL, &sequence->state) : PYLLM_OK;
}
