/* Sums, norms, softmax and the choice of experts. */
#include "cpu/kernels/kernels.h"

INLINE float sum_of(const float *x, int count) {
    reals total = {0};
    EACH_VECTOR(i, lanes, count) { total += load_lanes(x + i, lanes); }
    return sum_lanes(total);
}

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

void ISA(norm)(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int size = last_size(node);
    for (int vectors = row_vectors(node); vectors > 0; vectors--, x += size, result += size) {
        float center = node->op == PYLLM_OP_LAYER_NORM ? sum_of(x, size) / size : 0;
        /* Two sums take turns, so that neither waits for its last addition. */
        reals squares = {0}, other_squares = {0};
        EACH_VECTOR(i, lanes, size) {
            reals deviation = keep_lanes(load_lanes(x + i, lanes) - center, lanes, 0);
            reals updated = multiply_add(deviation, deviation, other_squares);
            other_squares = squares;
            squares = updated;
        }
        float scale = 1 / sqrtf(sum_lanes(squares + other_squares) / size + node->options.epsilon);
        EACH_VECTOR(i, lanes, size) { store_lanes(result + i, (load_lanes(x + i, lanes) - center) * scale, lanes); }
    }
}

/* Returns the sum of exp(x - peak), and keeps the terms if `terms` is given. */
INLINE float sum_exponentials(const float *x, int count, float peak, float *terms) {
    reals total = {0};
    EACH_VECTOR(i, lanes, count) {
        reals term = keep_lanes(exponential(load_lanes(x + i, lanes) - peak), lanes, 0);
        if (terms)
            store_lanes(terms + i, term, lanes);
        total += term;
    }
    return sum_lanes(total);
}

void ISA(softmax)(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int size = last_size(node);
    for (int vectors = row_vectors(node); vectors > 0; vectors--, x += size, result += size) {
        reals peaks = splat(-INFINITY);
        EACH_VECTOR(i, lanes, size) { peaks = maximum(keep_lanes(load_lanes(x + i, lanes), lanes, -INFINITY), peaks); }
        float scale = 1 / sum_exponentials(x, size, largest_lane(peaks), result);
        EACH_VECTOR(i, lanes, size) { store_lanes(result + i, load_lanes(result + i, lanes) * scale, lanes); }
    }
}

/* An insertion sort of the best so far. NaN ranks with minus infinity, and ties keep their order. */
static void choose_best(const float *logits, int experts, int used, int32_t *choices, float *ranked) {
    for (int expert = 0; expert < experts; expert++) {
        float logit = logits[expert] > -INFINITY ? logits[expert] : -INFINITY;
        if (expert >= used && logit <= ranked[used - 1])
            continue;
        int rank = smaller(expert, used - 1);
        for (; rank > 0 && ranked[rank - 1] < logit; rank--) {
            ranked[rank] = ranked[rank - 1];
            choices[rank] = choices[rank - 1];
        }
        ranked[rank] = logit;
        choices[rank] = expert;
    }
}

void ISA(moe_route)(const pyllm_tensor *node, struct row row) {
    const pyllm_route_options *options = &node->options.route;
    const float *logits = input_row(node, 0, row);
    int experts = last_size(node->inputs[0]), used = options->used;
    int32_t *choices = result_row(node, row);
    float *weights = (float *)choices + used;
    choose_best(logits, experts, used, choices, weights);
    for (int rank = 0; rank < used; rank++)
        weights[rank] = logits[choices[rank]];

    float peak = weights[0], total = options->sigmoid ? 1 : sum_exponentials(logits, experts, peak, NULL);
    EACH_VECTOR(i, lanes, used) {
        reals chosen = load_lanes(weights + i, lanes);
        store_lanes(weights + i, options->sigmoid ? sigmoid(chosen) : exponential(chosen - peak) / total, lanes);
    }
    if (!options->normalize)
        return;
    float chosen_total = fmaxf(sum_of(weights, used), SMALLEST_ROUTING_TOTAL);
    EACH_VECTOR(i, lanes, used) { store_lanes(weights + i, load_lanes(weights + i, lanes) / chosen_total, lanes); }
}
