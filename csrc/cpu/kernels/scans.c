/* Recurrences over the tokens of each sequence.
 *
 * A task is STATE_GROUP columns of one sequence's state, which stay in level 1 while all its tokens pass. Each lane has
 * a column of its own, and a prompt takes the same steps as decoding does, so the bits are the same. */
#include "cpu/kernels/kernels.h"
#include "graph/scan.h"

enum { VECTORS = STATE_GROUP / LANES, PREFETCH_BYTES = 2 << 10 };

#define EACH_PART(vector) \
    UNROLLED              \
    for (int vector = 0; vector < VECTORS; vector++)

/* One token of one task. */
struct update {
    const pyllm_tensor *node;
    int64_t row;
    int head, first_column, columns, size;
    const float *from; /* the state before the token, [size, STATE_GROUP] */
    float *to;
};

static const float *input_at(const struct update *update, int input, int64_t offset) {
    return (const float *)tensor_row(update->node->inputs[input], update->row, NULL) + offset;
}

/* Columns past the last are zeros. */
INLINE reals load_part(const float *source, int columns, int vector) {
    int lanes = smaller(LANES, columns - vector * LANES);
    return lanes > 0 ? load_lanes(source + vector * LANES, lanes) : splat(0);
}

INLINE void store_results(const struct update *update, const reals results[VECTORS]) {
    float *target = tensor_row(update->node, update->row, NULL);
    target += update->head * last_size(update->node) + update->first_column;
    EACH_PART(vector) {
        if (update->columns > vector * LANES)
            store_lanes(target + vector * LANES, results[vector], smaller(LANES, update->columns - vector * LANES));
    }
}

/* In decoding, each state comes from memory and is used once. The next task's follows this one's. */
INLINE void prefetch_state(const float *from, const float *to) {
    prefetch_lines((const char *)from + PREFETCH_BYTES, STATE_GROUP * sizeof(float));
    prefetch_lines((const char *)to + PREFETCH_BYTES, STATE_GROUP * sizeof(float));
}

INLINE void update_ssm(const struct update *update, int columns) {
    const float *rates = input_at(update, 2, update->first_column), *from = update->from;
    const float *write = input_at(update, 3, 0), *read = input_at(update, 4, 0);
    float *to = update->to;
    int64_t channels = last_size(update->node);
    reals steps[VECTORS], inputs[VECTORS], results[VECTORS] = {0};
    EACH_PART(vector) {
        steps[vector] = load_part(input_at(update, 1, update->first_column), columns, vector);
        inputs[vector] = steps[vector] * load_part(input_at(update, 0, update->first_column), columns, vector);
    }
    for (int i = 0; i < update->size; i++, rates += channels, from += STATE_GROUP, to += STATE_GROUP) {
        prefetch_state(from, to);
        EACH_PART(vector) {
            reals kept = exponential(steps[vector] * load_part(rates, columns, vector));
            reals state = multiply_add(kept, load(from + vector * LANES), inputs[vector] * write[i]);
            store(to + vector * LANES, state);
            results[vector] = multiply_add(state, splat(read[i]), results[vector]);
        }
    }
    store_results(update, results);
}

INLINE void update_linear(const struct update *update, bool read_first, bool is_cold) {
    const pyllm_tensor *node = update->node;
    const int size = update->size, key_head = update->head / (row_vectors(node) / row_vectors(node->inputs[1]));
    const int decays = last_size(node->inputs[3]), decay_stride = decays > 1;
    const float *query = input_at(update, 0, key_head * size), *key = input_at(update, 1, key_head * size);
    const float *value = input_at(update, 2, update->head * last_size(node) + update->first_column);
    const float *decay = input_at(update, 3, update->head * decays), *from = update->from;
    float *to = update->to;
    reals values[VECTORS], results[VECTORS] = {0};
    EACH_PART(vector) { values[vector] = load_part(value, update->columns, vector); }

    if (node->inputs[4]) {
        reals recalled[VECTORS] = {0}, rate = splat(*input_at(update, 4, update->head));
        for (int i = 0; i < size; i++) {
            reals weight = splat(key[i]) * splat(decay[i * decay_stride]);
            EACH_PART(vector) {
                recalled[vector] =
                    multiply_add(load(from + i * STATE_GROUP + vector * LANES), weight, recalled[vector]);
            }
        }
        EACH_PART(vector) { values[vector] = rate * (values[vector] - recalled[vector]); }
    }
    for (int i = 0; i < size; i++, decay += decay_stride, from += STATE_GROUP, to += STATE_GROUP) {
        reals kept = splat(*decay), written = splat(key[i]), read = splat(query[i]);
        if (is_cold)
            prefetch_state(from, to);
        EACH_PART(vector) {
            reals old = load(from + vector * LANES), state = multiply_add(values[vector], written, old * kept);
            store(to + vector * LANES, state);
            results[vector] = multiply_add(read_first ? old : state, read, results[vector]);
        }
    }
    store_results(update, results);
}

static void apply(const struct update *update) {
    bool is_cold = update->from != update->to;
    if (update->node->op == PYLLM_OP_SSM_SCAN)
        update->columns == STATE_GROUP ? update_ssm(update, STATE_GROUP) : update_ssm(update, update->columns);
    else if (update->node->options.read_first)
        is_cold ? update_linear(update, true, true) : update_linear(update, true, false);
    else
        is_cold ? update_linear(update, false, true) : update_linear(update, false, false);
}

static int64_t groups_per_head(const pyllm_tensor *node) { return divide_up(last_size(node), STATE_GROUP); }

/* A group's sequences are consecutive tasks, so that each thread gets its share of a long one. */
static int64_t prepare(const struct kernel *kernel, struct step *step, UNUSED int threads) {
    return row_vectors(kernel->node) * groups_per_head(kernel->node) * step->sequence_count;
}

static void compute_task(const struct kernel *kernel, const struct step *step, int64_t task, UNUSED char *scratch) {
    const pyllm_tensor *node = kernel->node;
    const struct step_sequence *sequence = &step->sequences[task % step->sequence_count];
    int64_t group = task / step->sequence_count;
    int size = last_size(scan_keys(node));
    int first_column = group % groups_per_head(node) * STATE_GROUP;
    struct update update = {.node = node,
                            .row = sequence->first_row,
                            .head = group / groups_per_head(node),
                            .first_column = first_column,
                            .columns = smaller(STATE_GROUP, last_size(node) - first_column),
                            .size = size,
                            .from = old_state(node, sequence) + group * size * STATE_GROUP};
    for (int32_t token = 0; token < sequence->token_count; token++, update.row++, update.from = update.to) {
        update.to = new_state(node, step, update.row) + group * size * STATE_GROUP;
        apply(&update);
    }
}

void ISA(resolve_scan)(struct kernel *kernel, UNUSED int64_t max_rows) {
    kernel->prepare = prepare;
    kernel->compute_task = compute_task;
}
