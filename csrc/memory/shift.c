/* Drops a span of a sequence. It is rare beside the steps that fill the gap again, so the host does it for all devices.
 */
#include <math.h>
#include <stdlib.h>

#include "base/status.h"
#include "graph/rotation.h"
#include "memory/mirror.h"
#include "memory/sequence.h"
#include "memory/sheet.h"

struct shift {
    pyllm_sequence *sequence;
    const pyllm_graph *graph;
    int32_t start, count, length; /* the length is that afterwards */
    struct page_table tables[MAX_POOLS];
    struct mirror sources[MAX_POOLS], targets[MAX_POOLS];
    float *vector; /* each of these has room for the longest */
    double *turns;
};

/* Takes the memory for pages like this one, which it would be too late to lack once positions have moved. */
static pyllm_status reserve_mirror(struct mirror *mirror, const pyllm_cache *cache, const struct page *page) {
    TRY(mirror_open(mirror, cache, page, false));
    mirror->page = NULL;
    return PYLLM_OK;
}

/* The new table shares those of the old one's pages that stay as they are, or that nobody else has. */
static pyllm_status reserve(struct shift *shift, int pool) {
    pyllm_cache *cache = shift->sequence->cache;
    const struct page_table *old = &shift->sequence->tables[pool];
    struct page_table *table = &shift->tables[pool];
    int32_t earliest = earliest_position(shift->sequence, pool);
    table->floor = earliest < shift->start ? earliest : larger(shift->start, earliest - shift->count);
    table->first = larger(table->floor / PAGE_TOKENS, first_needed_page(&cache->layout, pool, shift->length));
    table->end = table->first;
    TRY(reserve_table(table, page_end(shift->length)));
    while (table->end < page_end(shift->length)) {
        int number = table->end;
        struct page *page = number >= old->first ? old->pages[number] : NULL;
        if (page && (page->references == 1 || number < shift->start / PAGE_TOKENS))
            table->pages[number] = share_page(page);
        else
            TRY(take_page(cache, pool, &table->pages[number]));
        table->end++;
        if (page && page != table->pages[number] && number == shift->start / PAGE_TOKENS)
            TRY(copy_page(cache, table->pages[number], page));
    }
    if (table->first >= table->end)
        return PYLLM_OK;
    TRY(reserve_mirror(&shift->sources[pool], cache, table->pages[table->first]));
    return reserve_mirror(&shift->targets[pool], cache, table->pages[table->first]);
}

/* Only the blocks that hold a part of the rotation are rounded again. Its magnitude is in the keys already. */
static void rotate_back(const struct shift *shift, struct rotation rotation, struct sheet keys, char *page, int slot) {
    int pairs = pair_count(rotation), first = rotation.first_column / CACHE_BLOCK;
    int end = divide_up(rotation.first_column + 2 * pairs, CACHE_BLOCK);
    bool interleaved = rotation.rope->options.interleaved;
    for (int block = first; block < end; block++)
        read_block(keys, page, slot, block, shift->vector + block * CACHE_BLOCK);
    for (int pair = 0; pair < pairs; pair++) {
        float *a = shift->vector + rotation.first_column + (interleaved ? 2 * pair : pair);
        float *b = a + (interleaved ? 1 : pairs);
        double x = *a, y = *b, cosine = shift->turns[2 * pair], sine = shift->turns[2 * pair + 1];
        *a = x * cosine + y * sine;
        *b = y * cosine - x * sine;
    }
    for (int block = first; block < end; block++)
        write_block(keys, page, slot, block, shift->vector + block * CACHE_BLOCK);
}

/* Fills `count` positions from `first` on, which are within one page, as their sources are. */
static void move_layer(const struct shift *shift, const pyllm_tensor *node, int32_t first, int count) {
    const struct cache_layer *layer = &node->cache_layer;
    const char *source = shift->sources[layer->pool].parts[layer->device];
    char *target = shift->targets[layer->pool].parts[layer->device];
    struct rotation rotation = rotation_of(node);
    for (int pair = 0; pair < pair_count(rotation); pair++) {
        double angle = (double)shift->count * frequency_of(rotation, pair);
        shift->turns[2 * pair] = cos(angle);
        shift->turns[2 * pair + 1] = sin(angle);
    }
    for (int head = 0; head < layer->heads; head++) {
        for (int is_value = 0; is_value <= !layer->is_latent; is_value++) {
            struct sheet sheet = sheet_of(layer, shift->sequence->cache->type, head, is_value);
            for (int32_t position = first; position < first + count; position++) {
                load_vector(sheet, source, (position + shift->count) % PAGE_TOKENS, (char *)shift->vector);
                store_vector(sheet, target, position % PAGE_TOKENS, (char *)shift->vector);
                if (!is_value && rotation.rope)
                    rotate_back(shift, rotation, sheet, target, position % PAGE_TOKENS);
            }
        }
    }
}

/* In ascending order, no position is overwritten before it has moved. */
static pyllm_status move_pool(struct shift *shift, int pool) {
    const pyllm_cache *cache = shift->sequence->cache;
    struct mirror *source = &shift->sources[pool], *target = &shift->targets[pool];
    for (int32_t first = larger(shift->start, shift->tables[pool].floor), count; first < shift->length;
         first += count) {
        int32_t from = first + shift->count;
        count = smaller(shift->length - first, PAGE_TOKENS - larger(first % PAGE_TOKENS, from % PAGE_TOKENS));
        const struct page *read = shift->sequence->tables[pool].pages[from / PAGE_TOKENS];
        const struct page *written = shift->tables[pool].pages[first / PAGE_TOKENS];
        if (source->page != read)
            TRY(mirror_open(source, cache, read, true));
        if (target->page != written)
            TRY(mirror_open(target, cache, written, first % PAGE_TOKENS > 0));
        EACH_CACHE_WRITE(node, shift->graph) {
            if (node->cache_layer.pool == pool)
                move_layer(shift, node, first, count);
        }
        if ((first + count) % PAGE_TOKENS == 0 || first + count == shift->length)
            TRY(mirror_write_back(target, cache));
    }
    return PYLLM_OK;
}

static pyllm_status run(struct shift *shift) {
    pyllm_sequence *sequence = shift->sequence;
    int64_t longest = CACHE_BLOCK;
    EACH_CACHE_WRITE(node, shift->graph) {
        longest =
            larger(longest, round_up(larger(node->cache_layer.key_size, node->cache_layer.value_size), CACHE_BLOCK));
    }
    if (!(shift->vector = malloc(longest * sizeof(float))) || !(shift->turns = malloc(longest * sizeof(double))))
        return FAIL_NO_MEMORY("a shift");
    EACH_POOL(pool, sequence) { TRY(reserve(shift, pool)); }
    EACH_POOL(pool, sequence) {
        pyllm_status status = move_pool(shift, pool);
        if (status != PYLLM_OK) {
            pyllm_sequence_rewind(sequence, 0);
            return status;
        }
    }
    EACH_POOL(pool, sequence) {
        struct page_table old = sequence->tables[pool];
        sequence->tables[pool] = shift->tables[pool];
        shift->tables[pool] = old;
    }
    sequence->length = sequence->floor_length = shift->length;
    return PYLLM_OK;
}

pyllm_status pyllm_sequence_shift(pyllm_sequence *sequence, const pyllm_graph *graph, int32_t start, int32_t count) {
    TRY(check_idle_sequence(sequence, graph));
    TRY(pyllm_graph_check_shift(graph));
    REQUIRE(start >= 0 && count >= 0 && count <= sequence->length - start,
            "cannot drop %d tokens from %d on in a sequence of %d", count, start, sequence->length);
    if (count == 0)
        return PYLLM_OK;
    struct shift shift = {sequence, graph, start, count, .length = sequence->length - count};
    pyllm_status status = run(&shift);
    EACH_POOL(pool, sequence) {
        for (int number = shift.tables[pool].first; number < shift.tables[pool].end; number++)
            release_page(sequence->cache, shift.tables[pool].pages[number]);
        free(shift.tables[pool].pages);
        mirror_free(&shift.sources[pool]);
        mirror_free(&shift.targets[pool]);
    }
    free(shift.vector);
    free(shift.turns);
    return status;
}
