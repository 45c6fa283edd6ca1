/* Splits a product, with one matrix, one for each head or chosen experts, into tasks and pieces for the loops of
 * product.h. */
#include <stdalign.h>

#include "cpu/kernels/product.h"

enum {
    /* Enough tokens to make unpacking a small cost, and few enough for their activations to stay in level 2. */
    BATCH_TOKENS = 128,
    CODEBOOK_BATCH_TOKENS = 256, /* unpacking costs four times as much */
    /* A task of this many weights times tokens takes a microsecond or more, far longer than claiming it. */
    TASK_PRODUCTS = 1 << 15,
    /* For one token: about what memory delivers in the time of a few misses. */
    PREFETCH_BYTES = 2 << 10,
    /* Large blocks are read in bursts, and measure fastest with this. Small ones lose a tenth by it. */
    LARGE_PREFETCH_BYTES = 8 << 10,
    FEW_TOKENS = 4,
};

/* Consecutive product rows that use one matrix. */
struct batch {
    int64_t matrix, first;
    int count;
};

/* The workspace: a task is some panels of one batch. */
struct work {
    struct product_kernels kernels;
    int piece_columns;
    size_t row_bytes, panel_bytes, piece_bytes, piece_input_bytes, prefetch_bytes;
    int64_t panels_per_task, tasks_per_batch;
    struct product_row *rows;
    struct batch batches[]; /* then the rows, and then a count for each matrix */
};

struct scratch {
    alignas(CACHE_LINE) words unpacked[2 * PIECE_BYTES / sizeof(words)];
    alignas(CACHE_LINE) char interleaved[PIECE_BYTES + PIECE_BYTES / 8];
    /* A panel's results while they are summed. Rows of the output are often a power of two apart, so that they would
     * evict each other between pieces, and the last panel may have more rows than they have room for. */
    alignas(CACHE_LINE) float sums[CODEBOOK_BATCH_TOKENS][PANEL_HEIGHT];
    struct product_row rows_to_sums[CODEBOOK_BATCH_TOKENS];
};

static int64_t most_batches(const pyllm_weight *weight, int64_t vectors) {
    return vectors / BATCH_TOKENS + smaller(weight->matrices, vectors);
}

static int64_t matrix_of(const pyllm_weight *weight, const uint32_t *choices, int64_t vector) {
    return choices ? choices[vector] : weight->layout.rank == 3 ? vector : 0;
}

/* Sorts the vectors by matrix into `rows`. `ends` gets where each matrix's end, unless a choice is out of range. */
static bool sort_rows(const pyllm_tensor *node, const struct step *step, struct product_row *rows, int64_t *ends) {
    const pyllm_weight *weight = node->inputs[0]->weight;
    const pyllm_tensor *x = node->inputs[1], *choices = node->op == PYLLM_OP_EXPERT_MATMUL ? node->inputs[2] : NULL;
    int64_t count = row_count(node, step), vectors = row_vectors(node);
    memset(ends, 0, (weight->matrices + 1) * sizeof *ends);
    for (int64_t row = 0; weight->layout.rank == 3 && row < count; row++) {
        const uint32_t *matrices = choices ? tensor_row(choices, row, NULL) : NULL;
        for (int64_t vector = 0; vector < vectors; vector++) {
            int64_t matrix = matrix_of(weight, matrices, vector);
            if (matrix >= weight->matrices)
                return false;
            ends[matrix + 1]++;
        }
    }
    for (int64_t matrix = 1; matrix < weight->matrices; matrix++)
        ends[matrix] += ends[matrix - 1];

    /* A single vector serves all of a token's experts. */
    size_t input_stride = row_vectors(x) > 1 ? pyllm_row_bytes(x->layout.type, weight->columns) : 0;
    for (int64_t row = 0; row < count; row++) {
        const uint32_t *matrices = choices ? tensor_row(choices, row, NULL) : NULL;
        const char *input = tensor_row(x, row, NULL);
        float *output = tensor_row(node, row, NULL);
        for (int64_t vector = 0; vector < vectors; vector++, input += input_stride, output += weight->rows)
            rows[ends[matrix_of(weight, matrices, vector)]++] = (struct product_row){input, output};
    }
    return true;
}

static void choose_pieces(struct work *work, const pyllm_weight *weight, int64_t tokens) {
    pyllm_type type = weight->layout.type;
    /* Where a piece is rearranged for just a few tokens, short pieces let that overlap the products and the reads. The
     * bits of quantized products do not depend on the length. */
    bool is_rearranged = tokens > 1 || !weight->panel_height || !work->kernels.multiply_one;
    bool is_short = is_quantized(type) && is_rearranged && tokens <= FEW_TOKENS;
    work->piece_columns = is_short ? LARGEST_BLOCK : work->kernels.piece_columns;
    work->row_bytes = pyllm_row_bytes(type, weight->columns);
    work->panel_bytes = panel_bytes(type, weight->columns, PANEL_HEIGHT);
    work->piece_bytes = panel_bytes(type, work->piece_columns, PANEL_HEIGHT);
    work->piece_input_bytes = pyllm_row_bytes(activation_type(type), work->piece_columns);
    /* Most large blocks have their scales at the end, so their reads run a whole block ahead. */
    bool jumps = has_large_blocks(type) && !has_codebook(type) && type != PYLLM_Q4_K && type != PYLLM_Q5_K &&
                 type != PYLLM_IQ4_XS;
    work->prefetch_bytes = (has_large_blocks(type) ? LARGE_PREFETCH_BYTES : PREFETCH_BYTES) +
                           jumps * panel_bytes(type, LARGEST_BLOCK, PANEL_HEIGHT);
}

static int64_t prepare(const struct kernel *kernel, struct step *step, UNUSED int threads) {
    const pyllm_tensor *node = kernel->node;
    const pyllm_weight *weight = node->inputs[0]->weight;
    pyllm_type type = weight->layout.type;
    int64_t vectors = row_count(node, step) * row_vectors(node);
    struct work *work = kernel->workspace;
    work->kernels = is_quantized(type) ? ISA(quantized_products)(type) : ISA(float_products)(type);
    work->rows = (struct product_row *)(work->batches + most_batches(weight, vectors));
    int64_t *ends = (int64_t *)(work->rows + vectors);
    if (!sort_rows(node, step, work->rows, ends)) {
        report_bad_index(step, node);
        return 0;
    }

    int64_t batch_count = 0, most = has_codebook(type) ? CODEBOOK_BATCH_TOKENS : BATCH_TOKENS;
    for (int64_t matrix = 0, first = 0; matrix < weight->matrices; matrix++) {
        for (int64_t left; (left = ends[matrix] - first) > 0; first += work->batches[batch_count++].count) {
            /* Batches of equal size, in whole tiles. */
            int64_t share = round_up(divide_up(left, divide_up(left, most)), work->kernels.tile_tokens);
            work->batches[batch_count] = (struct batch){matrix, first, smaller(smaller(share, most), left)};
        }
    }
    choose_pieces(work, weight, vectors / batch_count);
    work->panels_per_task = divide_up(TASK_PRODUCTS, PANEL_HEIGHT * weight->columns * (vectors / batch_count));
    work->tasks_per_batch = divide_up(panels_per_matrix(weight, PANEL_HEIGHT), work->panels_per_task);
    return batch_count * work->tasks_per_batch;
}

/* The first byte of a panel. Packed or not, its bytes are consecutive, and the next panel's follow. */
static const char *panel_start(const pyllm_weight *weight, int64_t matrix, int64_t first_row) {
    pyllm_type type = weight->layout.type;
    if (!weight->panel_height)
        return weight->data + (matrix * weight->rows + first_row) * pyllm_row_bytes(type, weight->columns);
    int64_t index = matrix * panels_per_matrix(weight, PANEL_HEIGHT) + first_row / PANEL_HEIGHT;
    return weight->data + index * panel_bytes(type, weight->columns, PANEL_HEIGHT);
}

static int64_t first_row_of(const struct work *work, int64_t task) {
    return task % work->tasks_per_batch * work->panels_per_task * PANEL_HEIGHT;
}

static const void *first_read(const struct kernel *kernel, int64_t task) {
    const struct work *work = kernel->workspace;
    return panel_start(kernel->node->inputs[0]->weight, work->batches[task / work->tasks_per_batch].matrix,
                       first_row_of(work, task));
}

static void multiply_panel(const struct work *work, const pyllm_weight *weight, const char *start, int height,
                           const struct product_row *rows, int count, int64_t output_offset, struct scratch *scratch) {
    const struct product_kernels *kernels = &work->kernels;
    bool unpacks_as_it_goes = count == 1 && kernels->multiply_one;
    for (int64_t index = 0, column = 0; column < weight->columns; index++, column += work->piece_columns) {
        const char *panel = start + index * work->piece_bytes;
        size_t bytes = smaller(work->piece_bytes, work->panel_bytes - index * work->piece_bytes);
        /* In place, a piece is spread over all the rows, so the whole of the next panel has to be on its way. */
        size_t distance =
            !weight->panel_height ? work->panel_bytes : work->prefetch_bytes + !unpacks_as_it_goes * work->piece_bytes;
        struct piece piece = {.columns = smaller(work->piece_columns, weight->columns - column),
                              .input_offset = index * work->piece_input_bytes,
                              .output_offset = output_offset,
                              .upcoming = panel + distance,
                              .is_first = index == 0};
        if (!weight->panel_height) {
            ISA(interleave)(weight->layout.type, start + index * work->piece_bytes / PANEL_HEIGHT, work->row_bytes,
                            height, piece.columns, scratch->interleaved, piece.upcoming);
            panel = scratch->interleaved;
            piece.upcoming += bytes / 2; /* so that the products keep requests in flight too */
        }
        if (unpacks_as_it_goes) {
            kernels->multiply_one(panel, &piece, rows);
            continue;
        }
        int steps = divide_up(count, kernels->tile_tokens) * divide_up(piece.columns, kernels->step_columns);
        struct lookahead lookahead = {piece.upcoming, piece.upcoming + bytes, divide_up(bytes, steps * CACHE_LINE)};
        kernels->unpack(panel, piece.columns, scratch->unpacked);
        kernels->multiply_many(scratch->unpacked, &piece, rows, count, lookahead);
    }
}

INLINE void copy_floats(float *target, const float *source, int count) {
    EACH_VECTOR(index, lanes, count) { store_lanes(target + index, load(source + index), lanes); }
}

static void compute_task(const struct kernel *kernel, UNUSED const struct step *step, int64_t task, char *memory) {
    const pyllm_weight *weight = kernel->node->inputs[0]->weight;
    const struct work *work = kernel->workspace;
    const struct batch *batch = &work->batches[task / work->tasks_per_batch];
    const struct product_row *rows = work->rows + batch->first;
    struct scratch *scratch = (struct scratch *)memory;

    int64_t first = first_row_of(work, task);
    int64_t end = smaller(first + work->panels_per_task * PANEL_HEIGHT, weight->rows);
    const char *start = panel_start(weight, batch->matrix, first);
    size_t stride = weight->panel_height ? work->panel_bytes : PANEL_HEIGHT * work->row_bytes;
    if (batch->count <= FEW_TOKENS || weight->columns <= work->piece_columns) {
        for (; first + PANEL_HEIGHT <= end; first += PANEL_HEIGHT, start += stride)
            multiply_panel(work, weight, start, PANEL_HEIGHT, rows, batch->count, first, scratch);
    }
    for (int index = 0; first < end && index < batch->count; index++)
        scratch->rows_to_sums[index] = (struct product_row){rows[index].input, scratch->sums[index]};
    for (; first < end; first += PANEL_HEIGHT, start += stride) {
        int height = smaller(PANEL_HEIGHT, end - first);
        multiply_panel(work, weight, start, height, scratch->rows_to_sums, batch->count, 0, scratch);
        for (int index = 0; index < batch->count; index++)
            copy_floats(rows[index].output + first, scratch->sums[index], height);
    }
}

void ISA(resolve_matmul)(struct kernel *kernel, int64_t max_rows) {
    const pyllm_weight *weight = kernel->node->inputs[0]->weight;
    int64_t vectors = max_rows * row_vectors(kernel->node);
    kernel->prepare = prepare;
    kernel->compute_task = compute_task;
    kernel->first_read = kernel->node->op == PYLLM_OP_MATMUL ? first_read : NULL;
    kernel->scratch_bytes = sizeof(struct scratch);
    kernel->workspace_bytes = sizeof(struct work) + most_batches(weight, vectors) * sizeof(struct batch) +
                              vectors * sizeof(struct product_row) + (weight->matrices + 1) * sizeof(int64_t);
}
