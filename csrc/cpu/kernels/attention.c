/* Causal grouped-query attention over pages.
 *
 * A query is attended over each span of SPAN positions on its own, and the spans are merged in order. Spans start at
 * absolute positions, so the bits are the same in a prompt, in decoding, and with the spans on different threads. */
#include <stdalign.h>

#include "cpu/kernels/attention_tile.h"

enum {
    SPAN = 256,
    BLOCK_QUERIES = 48,        /* that share each span of a key head while it is in the cache */
    TASKS_PER_THREAD = 4,      /* with fewer, spans become tasks of their own */
    PARTIALS_BYTES = 16 << 20, /* for the results of those tasks; untouched memory costs nothing */
};

/* A softmax over some positions, not yet divided by its total. */
struct partial {
    float peak, total; /* the total is 0 if the query sees none of them */
    alignas(CACHE_LINE) float sums[];
};

/* Consecutive tokens of one sequence. With one key head, its queries are those tokens times the heads of the group. */
struct block {
    int32_t first_row, tokens, first_span, spans;
    int64_t first_task, first_partial; /* among those of one key head */
};

/* The workspace. */
struct work {
    bool split_spans;
    int32_t block_count;
    int64_t tasks_per_head, partials_per_head;
    atomic_int *finished_spans; /* for each key head and block */
    char *partials;
    struct block blocks[];
};

/* One key head of one block, as a task sees it. */
struct job {
    const pyllm_tensor *node;
    const struct step *step;
    const struct block *block;
    int head, group, query_count;
    size_t partial_bytes;
    float *scores, *queries;
};

static int group_size(const pyllm_tensor *node) { return row_vectors(node) / node->cache_layer.heads; }
static int block_tokens(const pyllm_tensor *node) { return larger(1, BLOCK_QUERIES / group_size(node)); }

static size_t partial_bytes(const pyllm_tensor *node) {
    return sizeof(struct partial) + value_stride(&node->cache_layer) * sizeof(float);
}

static struct partial *partial_at(const struct job *job, char *partials, int64_t index) {
    return (struct partial *)(partials + index * job->partial_bytes);
}

static int64_t prepare(const struct kernel *kernel, struct step *step, int threads) {
    const pyllm_tensor *node = kernel->node;
    struct work *work = kernel->workspace;
    int64_t heads = node->cache_layer.heads, spans = 0, partials = 0;
    struct block *block = work->blocks;
    for (const struct step_sequence *sequence = step->sequences; sequence < step->sequences + step->sequence_count;
         sequence++) {
        for (int32_t done = 0; done < sequence->token_count; done += block++->tokens) {
            int32_t row = sequence->first_row + done,
                    tokens = smaller(block_tokens(node), sequence->token_count - done);
            int32_t first = first_visible(&node->options.attention, step->positions[row]) / SPAN;
            *block = (struct block){row,   tokens,  first, step->positions[row + tokens - 1] / SPAN + 1 - first,
                                    spans, partials};
            spans += block->spans;
            partials += (int64_t)block->spans * tokens * group_size(node);
        }
    }
    work->block_count = block - work->blocks;
    work->finished_spans = (atomic_int *)block;
    work->partials =
        (char *)work + round_up((char *)(work->finished_spans + heads * work->block_count) - (char *)work, CACHE_LINE);
    work->partials_per_head = partials;
    work->split_spans = threads > 1 && spans > work->block_count &&
                        heads * work->block_count < TASKS_PER_THREAD * threads &&
                        heads * partials * partial_bytes(node) <= PARTIALS_BYTES;
    for (int64_t index = 0; work->split_spans && index < heads * work->block_count; index++)
        atomic_init(&work->finished_spans[index], 0);
    work->tasks_per_head = work->split_spans ? spans : work->block_count;
    return heads * work->tasks_per_head;
}

static int64_t last_position(const struct job *job, int query) {
    return job->step->positions[job->block->first_row] + query / job->group;
}

static int64_t first_position(const struct job *job, int query) {
    return first_visible(&job->node->options.attention, last_position(job, query));
}

/* The keys or the values of the job's head, in the page that holds `position`. */
static const char *cached(const struct job *job, int64_t position, bool values) {
    const struct cache_layer *layer = &job->node->cache_layer;
    int64_t offset = values ? value_offset(layer, job->head, 0) : key_offset(layer, job->head, 0);
    return page_at(job->step, job->block->first_row, position) + offset * format_of(job->step->cache_type).block_bytes;
}

/* Turns the scores from `first` to `end` into weights, and the others in the vectors from `low` to `high` into 0. */
static void exponentiate(float *scores, int low, int high, int first, int end, struct partial *partial) {
    for (int i = low; i < smaller(first, high); i++)
        scores[i] = -INFINITY;
    for (int i = larger(end, low); i < high; i++)
        scores[i] = -INFINITY;
    reals peaks = splat(-INFINITY), total = {0};
    for (int i = low; i < high; i += LANES)
        peaks = maximum(load(scores + i), peaks);
    partial->peak = first < end ? largest_lane(peaks) : 0;
    for (int i = low; i < high; i += LANES) {
        reals weights = exponential(load(scores + i) - partial->peak);
        store(scores + i, weights);
        total += weights;
    }
    partial->total = sum_lanes(total);
}

static bool is_finite(const float *values, int count) {
    reals zeros = {0};
    EACH_VECTOR(i, lanes, count) { zeros += load_lanes(values + i, lanes) * 0; }
    return sum_lanes(zeros) == 0;
}

/* Attends `rows` queries over one span, into consecutive partials. */
static void attend_span(const struct job *job, int first_query, int rows, int64_t span, char *partials) {
    const struct cache_layer *layer = &job->node->cache_layer;
    pyllm_type type = job->step->cache_type;
    int element = format_of(type).block_bytes;
    int64_t origin = span * SPAN, sequence_end = last_position(job, job->query_count - 1) + 1;
    /* What any of the rows sees, counted from the origin. */
    int first = larger(0, first_position(job, first_query) - origin);
    int end = smaller(SPAN, larger(0, last_position(job, first_query + rows - 1) + 1 - origin));
    if (first >= end) {
        for (int row = 0; row < rows; row++)
            partial_at(job, partials, row)->total = 0;
        return;
    }

    int low = first / GROUP * GROUP, high = round_up(end, GROUP);
    for (int start = low, stop; start < high; start = stop) {
        stop = smaller(high, (start / PAGE_TOKENS + 1) * PAGE_TOKENS);
        const char *keys = cached(job, origin + start, false);
        const char *upcoming = stop < high ? cached(job, origin + stop, false) : cached(job, origin + first, true);
        multiply_tile(type, rows,
                      &(struct tile_product){.left = job->queries + first_query * layer->key_size,
                                             .left_stride = layer->key_size,
                                             .right = keys + start % PAGE_TOKENS * layer->key_size * element,
                                             .step_stride = GROUP,
                                             .group_stride = GROUP * layer->key_size,
                                             .upcoming = upcoming,
                                             .steps = layer->key_size,
                                             .groups = (stop - start) / GROUP,
                                             .result = job->scores + start,
                                             .result_stride = SPAN});
    }
    for (int row = 0; row < rows; row++)
        exponentiate(job->scores + row * SPAN, low, high, larger(0, first_position(job, first_query + row) - origin),
                     smaller(SPAN, last_position(job, first_query + row) + 1 - origin), partial_at(job, partials, row));

    for (int start = first, stop; start < end; start = stop) {
        stop = smaller(end, (start / PAGE_TOKENS + 1) * PAGE_TOKENS);
        const char *values = cached(job, origin + start, true);
        const char *upcoming = origin + stop < sequence_end ? cached(job, origin + stop, stop < SPAN) : values;
        multiply_tile(type, rows,
                      &(struct tile_product){.left = job->scores + start,
                                             .left_stride = SPAN,
                                             .right = values + start % PAGE_TOKENS * value_stride(layer) * element,
                                             .step_stride = value_stride(layer),
                                             .group_stride = GROUP,
                                             .upcoming = upcoming,
                                             .steps = stop - start,
                                             .groups = value_stride(layer) / GROUP,
                                             .result = partial_at(job, partials, 0)->sums,
                                             .result_stride = job->partial_bytes / sizeof(float),
                                             .accumulate = start > first});
    }

    /* A value that a row cannot see has weight 0, which hides it only if it is finite. If one is not, it shows in every
     * row, and each has to go over just its own positions. */
    if (last_position(job, first_query) != last_position(job, first_query + rows - 1) &&
        !is_finite(partial_at(job, partials, 0)->sums, layer->value_size))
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
    for (int i = 0; i < job->node->cache_layer.value_size; i += LANES)
        store(merged->sums + i, multiply_add(load(next->sums + i), added, load(merged->sums + i) * kept));
    merged->total = next->total * added[0] + merged->total * kept[0];
    merged->peak = peak;
}

/* Where a query, or its result, is in a tensor of [tokens, heads, size]. */
static float *head_of(const struct job *job, const pyllm_tensor *tensor, int query) {
    float *row = tensor_row(tensor, job->block->first_row + query / job->group, NULL);
    return row + (job->head * job->group + query % job->group) * last_size(tensor);
}

static void scale_vector(const float *source, float scale, float *target, int size) {
    EACH_VECTOR(i, lanes, size) { store_lanes(target + i, load_lanes(source + i, lanes) * scale, lanes); }
}

static const struct block *block_of_task(const struct work *work, int64_t task) {
    if (!work->split_spans)
        return &work->blocks[task];
    const struct block *block = work->blocks; /* there are few, or the spans would not be split */
    while (task >= block->first_task + block->spans)
        block++;
    return block;
}

static void compute_task(const struct kernel *kernel, const struct step *step, int64_t task, char *scratch) {
    const pyllm_tensor *node = kernel->node;
    const struct work *work = kernel->workspace;
    const struct block *block = block_of_task(work, task % work->tasks_per_head);
    struct job job = {node, step, block, .head = task / work->tasks_per_head, .group = group_size(node)};
    int count = job.query_count = block->tokens * job.group, key_size = node->cache_layer.key_size;
    job.partial_bytes = partial_bytes(node);
    job.scores = (float *)scratch;
    char *merged = (char *)(job.scores + TILE_ROWS * SPAN), *latest = (char *)partial_at(&job, merged, count);
    job.queries = (float *)partial_at(&job, latest, TILE_ROWS);
    for (int query = 0; query < count; query++) {
        scale_vector(head_of(&job, node->inputs[0], query), node->options.attention.scale,
                     job.queries + query * key_size, key_size);
        partial_at(&job, merged, query)->total = 0;
    }

    if (work->split_spans) {
        char *partials =
            (char *)partial_at(&job, work->partials, job.head * work->partials_per_head + block->first_partial);
        int64_t span = task % work->tasks_per_head - block->first_task;
        for (int query = 0; query < count; query += TILE_ROWS)
            attend_span(&job, query, smaller(TILE_ROWS, count - query), block->first_span + span,
                        (char *)partial_at(&job, partials, span * count + query));
        /* Whichever task finishes last merges them all. */
        if (++work->finished_spans[job.head * work->block_count + (block - work->blocks)] < block->spans)
            return;
        for (int64_t index = 0; index < (int64_t)block->spans * count; index++)
            merge(&job, partial_at(&job, merged, index % count), partial_at(&job, partials, index));
    } else {
        for (int64_t span = block->first_span; span < block->first_span + block->spans; span++) {
            for (int query = 0; query < count; query += TILE_ROWS) {
                int rows = smaller(TILE_ROWS, count - query);
                attend_span(&job, query, rows, span, latest);
                for (int row = 0; row < rows; row++)
                    merge(&job, partial_at(&job, merged, query + row), partial_at(&job, latest, row));
            }
        }
    }
    for (int query = 0; query < count; query++) {
        const struct partial *result = partial_at(&job, merged, query);
        scale_vector(result->sums, 1 / result->total, head_of(&job, node, query), last_size(node));
    }
}

void ISA(resolve_attention)(struct kernel *kernel, int64_t max_rows) {
    const pyllm_tensor *node = kernel->node;
    int64_t queries = block_tokens(node) * group_size(node);
    kernel->prepare = prepare;
    kernel->compute_task = compute_task;
    kernel->scratch_bytes = (TILE_ROWS * SPAN + queries * node->cache_layer.key_size) * sizeof(float) +
                            (queries + TILE_ROWS) * partial_bytes(node);
    kernel->workspace_bytes = sizeof(struct work) + CACHE_LINE + PARTIALS_BYTES +
                              max_rows * (sizeof(struct block) + node->cache_layer.heads * sizeof(atomic_int));
}
