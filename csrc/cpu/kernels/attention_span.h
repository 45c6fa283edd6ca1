/* Attends some queries over one span of positions. Part of attention.c and of expanded_attention.c. */
#pragma once

#include <stdalign.h>

#include "cpu/kernels/attention_tile.h"
#include "cpu/kernels/sheets.h"

enum {
    SPAN = 256,
    BLOCK_QUERIES = 48, /* that share each span of a key head while it is in the cache */
};

/* A softmax over some positions, not yet divided by its total. */
struct partial {
    float peak, total; /* the total is 0 if the query sees none of them */
    alignas(CACHE_LINE) float sums[];
};

/* The queries of some consecutive tokens, for `group` consecutive heads that share a key head. */
struct job {
    const pyllm_tensor *node;
    const struct step *step;
    const struct cache_layer *layer;
    const pyllm_tensor *bias;
    struct sheet sheets[2]; /* of keys and of values */
    const char *own_pages;  /* if not NULL, the current span's, in place of the sequence's */
    size_t own_page_bytes;
    int64_t first_row;
    int first_head, key_head, group, query_count;
    size_t partial_bytes;
    struct range visible[BLOCK_QUERIES]; /* to each token */
    int64_t end;                         /* of them all */

    float *scores;  /* [rows, SPAN] */
    float *queries; /* scaled: [count, size], or for a latent layer [count / GROUP, size, GROUP] */
    float *keys;    /* for a latent layer: room for a tile's keys as floats, and then for its scores */
};

static struct partial *partial_at(const struct job *job, char *partials, int64_t index) {
    return (struct partial *)(partials + index * job->partial_bytes);
}

/* What a query sees of a span, counted from its origin. It is nothing if `first` is not before `end`. */
static struct range visible_in_span(const struct job *job, int query, int64_t origin) {
    struct range all = job->visible[query / job->group];
    return (struct range){smaller(SPAN, larger(0, all.first - origin)), smaller(SPAN, larger(0, all.end - origin))};
}

static const char *page_of(const struct job *job, int64_t position) {
    if (job->own_pages)
        return job->own_pages + position % SPAN / PAGE_TOKENS * job->own_page_bytes;
    return page_at(job->step, job->layer, job->first_row, position);
}

/* Where the key, or the value, of a position starts. */
static const char *cached(const struct job *job, int64_t position, bool is_value) {
    return page_of(job, position) + slot_offset(job->sheets[is_value], position % PAGE_TOKENS);
}

/* What a group of elements takes in the cache. */
static int group_bytes(pyllm_type type) { return stored_bytes(type, CACHE_BLOCK, 1) * GROUP / CACHE_BLOCK; }

/* They are the last of a sheet to be prefetched with it, and the first to be read. */
INLINE void prefetch_scales(const struct job *job, int64_t position, bool is_value) {
    struct sheet sheet = job->sheets[is_value];
    if (!is_quantized(sheet.type) || position >= job->end)
        return;
    const char *scales = page_of(job, position) + scale_offset(sheet, 0, 0);
    for (int block = 0; block < sheet.width / CACHE_BLOCK; block++)
        prefetch_lines(scales + block * 2 * PAGE_TOKENS, 2 * PAGE_TOKENS);
}

/* Completes a product whose right side starts at a position's key or value, and runs it. */
INLINE void multiply_cached(const struct job *job, int64_t position, bool is_value, int rows,
                            struct tile_product *product) {
    struct sheet sheet = job->sheets[is_value];
    product->right = cached(job, position, is_value);
    if (!is_quantized(sheet.type)) {
        multiply_tile(sheet.type, rows, product);
        return;
    }
    product->scales = page_of(job, position) + scale_offset(sheet, 0, 0);
    product->first_slot = position % PAGE_TOKENS;
    prefetch_scales(job, is_value ? position + SPAN : position, !is_value);
    ISA(multiply_codes)(sheet.type, !is_value, rows, product);
}

static int end_of_page(int start, int end) { return smaller(end, (start / PAGE_TOKENS + 1) * PAGE_TOKENS); }

static void score_keys(const struct job *job, int first_query, int rows, int64_t origin, struct range seen) {
    int64_t size = job->layer->key_size;
    for (int start = seen.first / GROUP * GROUP, stop; start < seen.end; start = stop) {
        stop = end_of_page(start, seen.end);
        bool is_last = stop == seen.end;
        multiply_cached(job, origin + start, false, rows,
                        &(struct tile_product){.left = job->queries + first_query * size,
                                               .left_stride = size,
                                               .step_stride = GROUP,
                                               .group_stride = GROUP * cell_count(job->sheets[0]),
                                               .upcoming = cached(job, origin + (is_last ? seen.first : stop), is_last),
                                               .upcoming_pace = group_bytes(job->sheets[is_last].type),
                                               .steps = size,
                                               .groups = divide_up(stop - start, GROUP),
                                               .result = job->scores + start,
                                               .result_stride = SPAN});
    }
}

/* Latent keys lie in rows, so here the lanes hold queries, and the scores are transposed afterwards. */
static void score_latent_keys(const struct job *job, int first_query, int rows, int64_t origin, struct range seen) {
    const struct cache_layer *layer = job->layer;
    int stride = job->sheets[0].width, skipped = first_query % GROUP, groups = divide_up(skipped + rows, GROUP);
    float *scores = job->keys + TILE_ROWS * stride;
    for (int start = seen.first, count; start < seen.end; start += count) {
        count = smaller(TILE_ROWS, end_of_page(start, seen.end) - start);
        const float *keys =
            read_rows(job->sheets[0], page_of(job, origin + start), start % PAGE_TOKENS, count, job->keys);
        multiply_tile(PYLLM_F32, count,
                      &(struct tile_product){
                          .left = keys,
                          .left_stride = stride,
                          .right = (char *)(job->queries + (first_query - skipped) * layer->key_size),
                          .step_stride = GROUP,
                          .group_stride = GROUP * layer->key_size,
                          .upcoming = cached(job, smaller(origin + start + count, job->end - 1), false),
                          .upcoming_pace = divide_up(TILE_ROWS * group_bytes(job->sheets[0].type), GROUP * groups),
                          .steps = layer->key_size,
                          .groups = groups,
                          .result = scores,
                          .result_stride = groups * GROUP});
        for (int key = 0; key < count; key++)
            for (int row = 0; row < rows; row++)
                job->scores[row * SPAN + start + key] = scores[key * groups * GROUP + skipped + row];
    }
}

/* Adds `edge`, and `slope` for each position of the distance from `anchor`. */
static void add_line(float *scores, int64_t first, int64_t end, int64_t anchor, float edge, float slope) {
    EACH_VECTOR(i, lanes, end - first) {
        reals distances = magnitude_of(to_reals(lane_numbers() + (int32_t)(first + i - anchor)));
        reals bias = multiply_add(distances, splat(slope), splat(edge));
        store_lanes(scores + first + i, load_lanes(scores + first + i, lanes) + bias, lanes);
    }
}

/* `own` is the query's position, counted from the span's origin. */
static void add_bias(float *scores, struct range seen, int64_t own, const float *table, int reach) {
    const float *last = table + 2 * reach;
    int64_t low = own - reach, high = own + reach, first = larger(seen.first, low);
    add_line(scores, seen.first, smaller(seen.end, low), low, table[0], table[0] - table[1]);
    EACH_VECTOR(i, lanes, smaller(seen.end, high) - first) {
        float *at = scores + first + i;
        store_lanes(at, load_lanes(at, lanes) + load_lanes(table + (first + i - low), lanes), lanes);
    }
    add_line(scores, larger(seen.first, high), seen.end, high, last[0], last[0] - last[-1]);
}

static void adjust_scores(const struct job *job, int query, int64_t origin, struct range seen, float *scores) {
    float softcap = job->node->options.scores.softcap;
    if (softcap) {
        EACH_VECTOR(i, lanes, seen.end - seen.first) {
            float *at = scores + seen.first + i;
            store_lanes(at, hyperbolic_tangent(load_lanes(at, lanes) * (1 / softcap)) * softcap, lanes);
        }
    }
    const pyllm_tensor *bias = job->bias;
    if (bias)
        add_bias(scores, seen, job->step->positions[job->first_row + query / job->group] - origin,
                 (float *)tensor_row(bias, 0, NULL) + (job->first_head + query % job->group) * last_size(bias),
                 last_size(bias) / 2);
}

/* Turns the scores that are `seen` into weights, and the others in the vectors from `low` to `high` into 0. */
static void exponentiate(float *scores, int low, int high, struct range seen, struct partial *partial) {
    for (int i = low; i < smaller(seen.first, high); i++)
        scores[i] = -INFINITY;
    for (int i = larger(seen.end, low); i < high; i++)
        scores[i] = -INFINITY;
    reals peaks = splat(-INFINITY), total = {0};
    for (int i = low; i < high; i += LANES)
        peaks = maximum(load(scores + i), peaks);
    float peak = partial->peak = seen.first < seen.end ? largest_lane(peaks) : 0;
    for (int i = low; i < high; i += LANES) {
        reals weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        total += weights;
    }
    partial->total = sum_lanes(total);
}

static void weigh_values(const struct job *job, int rows, int64_t origin, struct range seen, char *partials) {
    const struct cache_layer *layer = job->layer;
    for (int start = seen.first, stop; start < seen.end; start = stop) {
        stop = end_of_page(start, seen.end);
        bool looks_ahead = origin + stop < job->end && stop % PAGE_TOKENS == 0;
        const char *upcoming = cached(job, origin + (looks_ahead ? stop : start), !looks_ahead || stop < SPAN);
        int pace = !layer->is_latent * looks_ahead * group_bytes(job->sheets[stop < SPAN].type);
        for (int row = 0; row < rows; row += TILE_ROWS)
            multiply_cached(
                job, origin + start, true, smaller(TILE_ROWS, rows - row),
                &(struct tile_product){.left = job->scores + row * SPAN + start,
                                       .left_stride = SPAN,
                                       .step_stride = cell_count(job->sheets[1]),
                                       .group_stride = GROUP,
                                       /* Scoring has read a latent layer's page, which is too large for level 1. */
                                       .upcoming = layer->is_latent ? NULL : upcoming,
                                       .upcoming_pace = pace,
                                       .steps = stop - start,
                                       .groups = divide_up(layer->value_size, GROUP),
                                       .result = partial_at(job, partials, row)->sums,
                                       .result_stride = job->partial_bytes / sizeof(float),
                                       .accumulate = start > seen.first});
    }
}

static bool is_finite(const float *values, int count) {
    reals zeros = {0};
    EACH_VECTOR(i, lanes, count) { zeros += load_lanes(values + i, lanes) * 0; }
    return sum_lanes(zeros) == 0;
}

/* Attends `rows` queries over one span, into consecutive partials. Only a latent layer takes more than TILE_ROWS. */
static void attend_span(const struct job *job, int first_query, int rows, int64_t span, char *partials) {
    const struct cache_layer *layer = job->layer;
    int64_t origin = span * SPAN;
    struct range earliest = visible_in_span(job, first_query, origin);
    struct range latest = visible_in_span(job, first_query + rows - 1, origin), seen = {earliest.first, latest.end};
    if (seen.first >= seen.end) {
        for (int row = 0; row < rows; row++)
            partial_at(job, partials, row)->total = 0;
        return;
    }

    (layer->is_latent ? score_latent_keys : score_keys)(job, first_query, rows, origin, seen);
    for (int row = 0; row < rows; row++) {
        struct range own = visible_in_span(job, first_query + row, origin);
        float *scores = job->scores + row * SPAN;
        adjust_scores(job, first_query + row, origin, own, scores);
        exponentiate(scores, seen.first / GROUP * GROUP, round_up(seen.end, GROUP), own,
                     partial_at(job, partials, row));
    }
    weigh_values(job, rows, origin, seen, partials);

    /* A value that a row cannot see has weight 0, which hides it only if it is finite. If one is not, it shows in every
     * row, and each has to go over just its own positions. */
    bool rows_differ = earliest.end != latest.end || earliest.first != latest.first;
    if (rows_differ && !is_finite(partial_at(job, partials, 0)->sums, layer->value_size))
        for (int row = 0; row < rows; row++)
            attend_span(job, first_query + row, 1, span, (char *)partial_at(job, partials, row));
}

static void merge(const struct job *job, struct partial *merged, const struct partial *next) {
    if (next->total == 0)
        return;
    if (merged->total == 0) {
        memcpy(merged, next, job->partial_bytes);
        return;
    }
    float peak = merged->peak > next->peak ? merged->peak : next->peak;
    reals kept = exponential(splat(merged->peak - peak)), added = exponential(splat(next->peak - peak));
    for (int i = 0; i < job->layer->value_size; i += LANES)
        store(merged->sums + i, multiply_add(load(next->sums + i), added, load(merged->sums + i) * kept));
    merged->total = next->total * added[0] + merged->total * kept[0];
    merged->peak = peak;
}

/* All of a job's queries over one span. `latest` has room for `most_rows` partials. */
static void attend_and_merge(const struct job *job, int64_t span, int most_rows, char *merged, char *latest) {
    for (int query = 0; query < job->query_count; query += most_rows) {
        int rows = smaller(most_rows, job->query_count - query);
        attend_span(job, query, rows, span, latest);
        for (int row = 0; row < rows; row++)
            merge(job, partial_at(job, merged, query + row), partial_at(job, latest, row));
    }
}

/* Where a query, or its result, is in a tensor of [tokens, heads, size]. */
static float *head_of(const struct job *job, const pyllm_tensor *tensor, int query) {
    float *row = tensor_row(tensor, job->first_row + query / job->group, NULL);
    return row + (job->first_head + query % job->group) * last_size(tensor);
}

static void store_results(const struct job *job, char *merged) {
    for (int query = 0; query < job->query_count; query++) {
        const struct partial *result = partial_at(job, merged, query);
        scale_vector(result->sums, 1 / result->total, head_of(job, job->node, query), last_size(job->node));
    }
}

static size_t partial_bytes(const pyllm_tensor *node) {
    return sizeof(struct partial) + round_up(last_size(node), GROUP) * sizeof(float);
}

static void set_tokens(struct job *job, int64_t first_row, int count) {
    job->first_row = first_row;
    job->query_count = count * job->group;
    for (int token = 0; token < count; token++)
        job->visible[token] = visible_range(job->step, &job->node->cache_layer, first_row + token);
    job->end = job->visible[count - 1].end;
}
