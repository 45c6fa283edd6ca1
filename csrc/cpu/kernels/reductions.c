/* Sums, norms and softmax. */
#include "cpu/kernels/reductions.h"

void ISA(sum)(const pyllm_tensor *node, struct row row) {
    const pyllm_layout *layout = &node->inputs[0]->layout;
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int axis = node->options.axis, terms = layout->shape[axis], runs = product(layout->shape, axis);
    int inner = row_elements(node) / runs;
    for (int run = 0; run < runs; run++, x += terms * inner, result += inner) {
        EACH_VECTOR(i, lanes, inner) {
            reals total = {0};
            for (int term = 0; term < terms; term++)
                total += load_lanes(x + term * inner + i, lanes);
            store_lanes(result + i, total, lanes);
        }
    }
}

INLINE float sum_of_squares(const float *x, int count, float center) {
    /* Two sums take turns, so that neither waits for its last addition. */
    reals squares = {0}, other_squares = {0};
    EACH_VECTOR(i, lanes, count) {
        reals deviation = keep_lanes(load_lanes(x + i, lanes) - center, lanes, 0);
        reals updated = multiply_add(deviation, deviation, other_squares);
        other_squares = squares;
        squares = updated;
    }
    return sum_lanes(squares + other_squares);
}

INLINE void standardize(const float *x, int count, float center, float variance, float *result) {
    float scale = 1 / sqrtf(variance);
    EACH_VECTOR(i, lanes, count) { store_lanes(result + i, (load_lanes(x + i, lanes) - center) * scale, lanes); }
}

void ISA(norm)(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int size = last_size(node);
    for (int vectors = row_vectors(node); vectors > 0; vectors--, x += size, result += size) {
        float center = node->op == PYLLM_OP_LAYER_NORM ? sum_of(x, size) / size : 0;
        standardize(x, size, center, sum_of_squares(x, size, center) / size + node->options.epsilon, result);
    }
}

static int64_t count_groups(const struct kernel *kernel, struct step *step, UNUSED int threads) {
    return step->sequence_count * row_vectors(kernel->node);
}

static void normalize_group(const struct kernel *kernel, const struct step *step, int64_t task, UNUSED char *scratch) {
    const pyllm_tensor *node = kernel->node, *x = node->inputs[0];
    const struct step_sequence *sequence = &step->sequences[task / row_vectors(node)];
    int size = last_size(node), start = task % row_vectors(node) * size;
    int64_t first = sequence->first_row, end = first + sequence->token_count;
    double count = (end - first) * size, total = 0, squares = 0;
    for (int64_t row = first; row < end; row++)
        total += sum_of((float *)tensor_row(x, row, NULL) + start, size);
    for (int64_t row = first; row < end; row++)
        squares += sum_of_squares((float *)tensor_row(x, row, NULL) + start, size, total / count);
    for (int64_t row = first; row < end; row++)
        standardize((float *)tensor_row(x, row, NULL) + start, size, total / count,
                    squares / count + node->options.epsilon, (float *)tensor_row(node, row, NULL) + start);
}

void ISA(resolve_group_norm)(struct kernel *kernel, UNUSED int64_t max_rows) {
    kernel->prepare = count_groups;
    kernel->compute_task = normalize_group;
}

void ISA(softmax)(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int size = last_size(node);
    for (int vectors = row_vectors(node); vectors > 0; vectors--, x += size, result += size)
        softmax_of(x, size, result);
}
