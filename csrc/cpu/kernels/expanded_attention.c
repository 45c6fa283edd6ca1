/* Attention over latent memory, by expanding it.
 *
 * A task is one head of many tokens of a sequence. It expands each span into pages of its own, in F16 or F32, and
 * then attends over those as attention.c does. So its memory does not grow with the sequence. */
#include "cpu/kernels/attention_span.h"

enum { TASK_TOKENS = 2048 }; /* that share each expansion */

/* The workspace is one of these for each task of a head, after a first whose `tokens` is their count. */
struct piece {
    int32_t first_row, tokens;
};

/* Offsets into a thread's scratch, which starts with the scores. */
struct scratch_layout {
    size_t queries, latest, weights, latents, expanded, pages, merged;
};

/* A task's own part of the work. */
struct expansion {
    struct job job;
    struct cache_layer layer;  /* of its pages */
    char *weights;             /* [columns / GROUP, rank, GROUP]: the columns for keys, padded, then those for values */
    float *latents, *expanded; /* for one page's positions */
    char *pages;
};

static int key_columns(const pyllm_tensor *node) { return round_up(last_size(node->inputs[2]), GROUP); }
static int all_columns(const pyllm_tensor *node) { return key_columns(node) + round_up(last_size(node), GROUP); }

static struct cache_layer expanded_layer(const pyllm_tensor *node) {
    return (struct cache_layer){.heads = 1, .key_size = last_size(node->inputs[0]), .value_size = last_size(node)};
}

static struct scratch_layout lay_out_scratch(const pyllm_tensor *node) {
    struct cache_layer layer = expanded_layer(node);
    struct scratch_layout at = {.queries = TILE_ROWS * SPAN * sizeof(float)};
    at.latest = at.queries + BLOCK_QUERIES * layer.key_size * sizeof(float);
    at.weights = at.latest + TILE_ROWS * partial_bytes(node);
    at.latents = at.weights + all_columns(node) * node->cache_layer.value_size * sizeof(float);
    at.expanded = at.latents + PAGE_TOKENS * round_up(node->cache_layer.key_size, CACHE_BLOCK) * sizeof(float);
    at.pages = at.expanded + PAGE_TOKENS * all_columns(node) * sizeof(float);
    at.merged =
        at.pages + SPAN / PAGE_TOKENS * extent_bytes(layer_end(&layer), (pyllm_cache_type){PYLLM_F32, PYLLM_F32});
    return at;
}

static int64_t prepare(const struct kernel *kernel, struct step *step, UNUSED int threads) {
    struct piece *pieces = kernel->workspace;
    int count = 0;
    for (int32_t index = 0; index < step->sequence_count; index++) {
        const struct step_sequence *sequence = &step->sequences[index];
        for (int32_t done = 0; done < sequence->token_count; done += TASK_TOKENS)
            pieces[++count] =
                (struct piece){sequence->first_row + done, smaller(TASK_TOKENS, sequence->token_count - done)};
    }
    pieces[0].tokens = count;
    return count * row_vectors(kernel->node);
}

static void load_weights(const struct expansion *task) {
    const pyllm_tensor *node = task->job.node;
    const pyllm_weight *to_keys = node->inputs[2]->weight, *to_values = node->inputs[3]->weight;
    pyllm_type type = task->job.sheets[0].type;
    int64_t rank = to_keys->rows;
    float *row = task->latents; /* with the floats after them, there is room for a row of either weight */
    memset(task->weights, 0, all_columns(node) * rank * cell_bytes(type));
    for (int64_t index = 0; index < rank; index++) {
        weight_decode_row(to_keys, task->job.first_head, index, row);
        for (int64_t column = 0; column < to_keys->columns; column += GROUP)
            write_elements(type, row + column, smaller(GROUP, to_keys->columns - column), task->weights,
                           column * rank + index * GROUP, 1);
    }
    for (int64_t index = 0; index < to_values->rows; index++) {
        int64_t column = key_columns(node) + index;
        weight_decode_row(to_values, task->job.first_head, index, row);
        write_elements(type, row, rank, task->weights, column / GROUP * GROUP * rank + column % GROUP, GROUP);
    }
}

/* `count` positions from `start` on, within one page. */
static void expand(const struct expansion *task, int64_t start, int count) {
    const struct job *job = &task->job;
    const struct cache_layer *stored = &job->node->cache_layer;
    struct sheet sheet = sheet_of(stored, job->step->cache_type, 0, false);
    pyllm_type type = job->sheets[0].type;
    int rank = stored->value_size, stride = sheet.width, columns = all_columns(job->node);
    const float *latents =
        read_rows(sheet, page_at(job->step, stored, job->first_row, start), start % PAGE_TOKENS, count, task->latents);

    /* As many columns as a tile can take stay in level 1 while the positions pass. */
    const int width = widest_groups(TILE_ROWS) * GROUP;
    for (int column = 0; column < columns; column += width)
        for (int row = 0; row < count; row += TILE_ROWS)
            multiply_tile(type, smaller(TILE_ROWS, count - row),
                          &(struct tile_product){.left = latents + row * stride,
                                                 .left_stride = stride,
                                                 .right = task->weights + (int64_t)column * rank * cell_bytes(type),
                                                 .step_stride = GROUP,
                                                 .group_stride = GROUP * rank,
                                                 .upcoming = task->weights,
                                                 .steps = rank,
                                                 .groups = smaller(width, columns - column) / GROUP,
                                                 .result = task->expanded + row * columns + column,
                                                 .result_stride = columns});

    char *page = task->pages + start % SPAN / PAGE_TOKENS * job->own_page_bytes;
    int size = last_size(job->node->inputs[2]);
    for (int row = 0, slot = start % PAGE_TOKENS; row < count; row++, slot++) {
        const float *expanded = task->expanded + row * columns, *rest = latents + row * stride + rank;
        char *key = page + slot_offset(job->sheets[0], slot);
        write_elements(type, expanded, size, key, 0, KEY_GROUP);
        write_elements(type, rest, stored->key_size - rank, key, size * KEY_GROUP, KEY_GROUP);
        write_elements(type, expanded + key_columns(job->node), task->layer.value_size,
                       page + slot_offset(job->sheets[1], slot), 0, 1);
    }
}

static void attend_tokens(const struct job *job, int64_t span, char *merged, char *latest) {
    int size = job->layer->key_size;
    if (job->end <= span * SPAN)
        return;
    for (int query = 0; query < job->query_count; query++)
        scale_vector(head_of(job, job->node->inputs[0], query), job->node->options.scores.scale,
                     job->queries + query * size, size);
    attend_and_merge(job, span, TILE_ROWS, merged, latest);
}

static void compute_task(const struct kernel *kernel, const struct step *step, int64_t number, char *scratch) {
    const pyllm_tensor *node = kernel->node;
    const struct piece *pieces = kernel->workspace, piece = pieces[1 + number % pieces[0].tokens];
    struct scratch_layout at = lay_out_scratch(node);
    struct expansion task = {.job = {.node = node,
                                     .step = step,
                                     .layer = &task.layer,
                                     .own_pages = scratch + at.pages,
                                     .first_row = piece.first_row,
                                     .first_head = number / pieces[0].tokens,
                                     .group = 1,
                                     .partial_bytes = partial_bytes(node),
                                     .scores = (float *)scratch,
                                     .queries = (float *)(scratch + at.queries)},
                             .layer = expanded_layer(node),
                             .weights = scratch + at.weights,
                             .latents = (float *)(scratch + at.latents),
                             .expanded = (float *)(scratch + at.expanded),
                             .pages = scratch + at.pages};
    struct job *job = &task.job;
    pyllm_type own = step->cache_type.keys == PYLLM_F32 ? PYLLM_F32 : PYLLM_F16;
    for (int is_value = 0; is_value < 2; is_value++)
        job->sheets[is_value] = sheet_of(&task.layer, (pyllm_cache_type){own, own}, 0, is_value);
    job->own_page_bytes = extent_bytes(layer_end(&task.layer), (pyllm_cache_type){own, own});
    char *merged = scratch + at.merged;
    load_weights(&task);
    for (int token = 0; token < piece.tokens; token++)
        partial_at(job, merged, token)->total = 0;

    int64_t start = visible_range(step, &node->cache_layer, piece.first_row).first;
    int64_t end = visible_range(step, &node->cache_layer, piece.first_row + piece.tokens - 1).end;
    for (int64_t span = start / SPAN; start < end; span++) {
        for (int stop; start < smaller(end, (span + 1) * SPAN); start = stop) {
            stop = end_of_page(start, end);
            expand(&task, start, stop - start);
        }
        for (int token = 0; token < piece.tokens; token += BLOCK_QUERIES) {
            set_tokens(job, piece.first_row + token, smaller(BLOCK_QUERIES, piece.tokens - token));
            attend_tokens(job, span, (char *)partial_at(job, merged, token), scratch + at.latest);
        }
    }
    job->first_row = piece.first_row;
    job->query_count = piece.tokens;
    store_results(job, merged);
}

void ISA(resolve_expanded_attention)(struct kernel *kernel, int64_t max_rows) {
    kernel->prepare = prepare;
    kernel->compute_task = compute_task;
    kernel->scratch_bytes =
        lay_out_scratch(kernel->node).merged + smaller(max_rows, TASK_TOKENS) * partial_bytes(kernel->node);
    kernel->workspace_bytes = (max_rows + 1) * sizeof(struct piece);
}
