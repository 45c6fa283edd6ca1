/* Grouped-query attention over pages.
 *
 * A query is attended over each span of SPAN positions on its own, and the spans are merged in order. Spans start at
 * absolute positions, so the bits are the same in a prompt, in decoding, and with the spans on different threads. */
#include <stdatomic.h>

#include "cpu/kernels/attention_span.h"

enum {
    TASKS_PER_THREAD = 4,      /* with fewer, spans become tasks of their own */
    PARTIALS_BYTES = 16 << 20, /* for the results of those tasks; untouched memory costs nothing */
};

/* Consecutive tokens of one sequence. With one group of heads they make a job. */
struct block {
    int32_t first_row, tokens, first_span, spans;
    int64_t first_task, first_partial; /* among those of one group */
};

/* The workspace. */
struct work {
    bool split_spans;
    int32_t block_count;
    int64_t tasks_per_group, partials_per_group;
    atomic_int *finished_spans; /* for each group and block */
    char *partials;
    struct block blocks[];
};

/* The heads that share a key head, or a part of them if they are more than a block should have. */
static int group_size(const pyllm_tensor *node) {
    int size = row_vectors(node) / node->cache_layer.heads;
    while (size > BLOCK_QUERIES && size % 2 == 0)
        size /= 2;
    return size;
}

static int group_count(const pyllm_tensor *node) { return row_vectors(node) / group_size(node); }
static int block_tokens(const pyllm_tensor *node) { return larger(1, BLOCK_QUERIES / group_size(node)); }

static int64_t prepare(const struct kernel *kernel, struct step *step, int threads) {
    const pyllm_tensor *node = kernel->node;
    struct work *work = kernel->workspace;
    int64_t spans = 0, partials = 0;
    struct block *block = work->blocks;
    for (int32_t index = 0; index < step->sequence_count; index++) {
        int32_t row = step->sequences[index].first_row, end = row + step->sequences[index].token_count;
        for (; row < end; row += block++->tokens) {
            int32_t tokens = smaller(block_tokens(node), end - row);
            int32_t first = visible_range(step, &node->cache_layer, row).first / SPAN;
            int32_t count = divide_up(visible_range(step, &node->cache_layer, row + tokens - 1).end, SPAN) - first;
            *block = (struct block){row, tokens, first, count, spans, partials};
            spans += count;
            partials += (int64_t)count * tokens * group_size(node);
        }
    }
    work->block_count = block - work->blocks;
    int64_t groups = group_count(node), jobs = groups * work->block_count;
    work->finished_spans = (atomic_int *)block;
    work->partials = (char *)work + round_up((char *)(work->finished_spans + jobs) - (char *)work, CACHE_LINE);
    work->partials_per_group = partials;
    work->split_spans = threads > 1 && spans > work->block_count && jobs < TASKS_PER_THREAD * threads &&
                        groups * partials * partial_bytes(node) <= PARTIALS_BYTES;
    for (int64_t index = 0; work->split_spans && index < jobs; index++)
        atomic_init(&work->finished_spans[index], 0);
    work->tasks_per_group = work->split_spans ? spans : work->block_count;
    return groups * work->tasks_per_group;
}

static void load_queries(const struct job *job) {
    int size = job->node->cache_layer.key_size;
    float scale = job->node->options.scores.scale;
    if (!job->node->cache_layer.is_latent) {
        for (int query = 0; query < job->query_count; query++)
            scale_vector(head_of(job, job->node->inputs[0], query), scale, job->queries + query * size, size);
        return;
    }
    for (int query = 0; query < round_up(job->query_count, GROUP); query++) {
        /* The spare lanes repeat the last query. */
        const float *source = head_of(job, job->node->inputs[0], smaller(query, job->query_count - 1));
        float *target = job->queries + query / GROUP * GROUP * size + query % GROUP;
        for (int i = 0; i < size; i++)
            target[i * GROUP] = source[i] * scale;
    }
}

/* A sink is a span of its own, with one position and a value of zeros. */
static void start_merging(const struct job *job, char *merged) {
    const float *sinks = job->node->inputs[2] ? tensor_row(job->node->inputs[2], 0, NULL) : NULL;
    for (int query = 0; query < job->query_count; query++) {
        struct partial *partial = partial_at(job, merged, query);
        partial->total = sinks != NULL;
        if (sinks) {
            partial->peak = sinks[job->first_head + query % job->group];
            memset(partial->sums, 0, job->partial_bytes - sizeof *partial);
        }
    }
}

/* Converting latent keys is worth sharing among all of a job's queries. */
static int rows_at_once(const pyllm_tensor *node) {
    return node->cache_layer.is_latent ? block_tokens(node) * group_size(node) : TILE_ROWS;
}

/* Offsets into a thread's scratch, which starts with the scores. */
struct scratch_layout {
    size_t merged, latest, queries, keys, end;
};

static struct scratch_layout lay_out_scratch(const pyllm_tensor *node) {
    const struct cache_layer *layer = &node->cache_layer;
    int64_t queries = round_up(block_tokens(node) * group_size(node), GROUP);
    struct scratch_layout at = {.merged = rows_at_once(node) * SPAN * sizeof(float)};
    at.latest = at.merged + queries * partial_bytes(node);
    at.queries = at.latest + rows_at_once(node) * partial_bytes(node);
    at.keys = at.queries + queries * layer->key_size * sizeof(float);
    at.end =
        at.keys + layer->is_latent * TILE_ROWS * (round_up(layer->key_size, CACHE_BLOCK) + queries) * sizeof(float);
    return at;
}

static const struct block *block_of_task(const struct work *work, int64_t task) {
    if (!work->split_spans)
        return &work->blocks[task];
    const struct block *block = work->blocks; /* there are few, or the spans would not be split */
    while (task >= block->first_task + block->spans)
        block++;
    return block;
}

static void describe_job(struct job *job, const pyllm_tensor *node, const struct step *step, const struct block *block,
                         int group) {
    job->node = node;
    job->step = step;
    job->layer = &node->cache_layer;
    job->bias = node->inputs[3];
    job->own_pages = NULL;
    job->group = group_size(node);
    job->first_head = group * job->group;
    job->key_head = job->first_head / (row_vectors(node) / node->cache_layer.heads);
    for (int is_value = 0; is_value < 2; is_value++)
        job->sheets[is_value] = sheet_of(job->layer, step->cache_type, job->key_head, is_value);
    job->partial_bytes = partial_bytes(node);
    set_tokens(job, block->first_row, block->tokens);
}

static void compute_task(const struct kernel *kernel, const struct step *step, int64_t task, char *scratch) {
    const pyllm_tensor *node = kernel->node;
    const struct work *work = kernel->workspace;
    int64_t group = task / work->tasks_per_group;
    const struct block *block = block_of_task(work, task % work->tasks_per_group);
    struct scratch_layout at = lay_out_scratch(node);
    struct job job;
    describe_job(&job, node, step, block, group);
    job.scores = (float *)scratch;
    job.queries = (float *)(scratch + at.queries);
    job.keys = (float *)(scratch + at.keys);
    char *merged = scratch + at.merged, *latest = scratch + at.latest;
    int count = job.query_count, most_rows = rows_at_once(node);
    load_queries(&job);
    start_merging(&job, merged);

    if (work->split_spans) {
        char *partials =
            (char *)partial_at(&job, work->partials, group * work->partials_per_group + block->first_partial);
        int64_t span = task % work->tasks_per_group - block->first_task;
        for (int query = 0; query < count; query += most_rows)
            attend_span(&job, query, smaller(most_rows, count - query), block->first_span + span,
                        (char *)partial_at(&job, partials, span * count + query));
        /* Whichever task finishes last merges them all. */
        if (++work->finished_spans[group * work->block_count + (block - work->blocks)] < block->spans)
            return;
        for (int64_t index = 0; index < (int64_t)block->spans * count; index++)
            merge(&job, partial_at(&job, merged, index % count), partial_at(&job, partials, index));
    } else {
        for (int64_t span = block->first_span; span < block->first_span + block->spans; span++)
            attend_and_merge(&job, span, most_rows, merged, latest);
    }
    store_results(&job, merged);
}

void ISA(resolve_attention)(struct kernel *kernel, int64_t max_rows) {
    const pyllm_tensor *node = kernel->node;
    kernel->prepare = prepare;
    kernel->compute_task = compute_task;
    kernel->scratch_bytes = lay_out_scratch(node).end;
    kernel->workspace_bytes = sizeof(struct work) + CACHE_LINE + PARTIALS_BYTES +
                              max_rows * (sizeof(struct block) + group_count(node) * sizeof(atomic_int));
}
