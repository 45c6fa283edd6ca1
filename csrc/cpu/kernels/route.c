/* The choice of experts. */
#include "cpu/kernels/reductions.h"

/* Scratch: arrays of one entry for each expert. */
struct lists {
    float *shares, *scores, *totals, *best;
    int32_t *chosen;
};

/* An insertion sort of the best so far. NaN ranks with minus infinity, and ties keep their order. */
static void choose_best(const float *scores, int count, int wanted, int32_t *chosen, float *best) {
    for (int index = 0; index < count; index++) {
        float score = scores[index] > -INFINITY ? scores[index] : -INFINITY;
        if (index >= wanted && score <= best[wanted - 1])
            continue;
        int rank = smaller(index, wanted - 1);
        for (; rank > 0 && best[rank - 1] < score; rank--) {
            best[rank] = best[rank - 1];
            chosen[rank] = chosen[rank - 1];
        }
        best[rank] = score;
        chosen[rank] = index;
    }
}

static void keep_best_groups(const pyllm_route_options *options, int experts, const struct lists *lists) {
    int size = experts / options->groups;
    for (int group = 0; group < options->groups; group++) {
        choose_best(lists->scores + group * size, size, options->group_terms, lists->chosen, lists->best);
        lists->totals[group] = sum_of(lists->best, options->group_terms);
    }
    choose_best(lists->totals, options->groups, options->groups, lists->chosen, lists->best);
    for (int rank = options->groups_used; rank < options->groups; rank++)
        for (int member = 0; member < size; member++)
            lists->scores[lists->chosen[rank] * size + member] = -INFINITY;
}

static void route(const pyllm_tensor *node, struct row row) {
    const pyllm_route_options *options = &node->options.route;
    const float *logits = input_row(node, 0, row), *bias = node->inputs[1] ? input_row(node, 1, row) : NULL;
    int experts = last_size(node->inputs[0]), used = options->used;
    int32_t *choices = result_row(node, row);
    float *weights = (float *)choices + used, *room = (float *)row.scratch;
    struct lists lists = {room, room + experts, room + 2 * experts, room + 3 * experts, (int32_t *)room + 4 * experts};

    if (options->sigmoid)
        EACH_VECTOR(i, lanes, experts) { store_lanes(lists.shares + i, sigmoid(load_lanes(logits + i, lanes)), lanes); }
    else
        softmax_of(logits, experts, lists.shares);
    /* Where only their order matters, logits tell apart what rounds to the same share. */
    const float *scores = bias || options->groups > 1 ? lists.shares : logits;
    EACH_VECTOR(i, lanes, experts) {
        store_lanes(lists.scores + i, load_lanes(scores + i, lanes) + (bias ? load_lanes(bias + i, lanes) : splat(0)),
                    lanes);
    }
    if (options->groups > 1)
        keep_best_groups(options, experts, &lists);

    choose_best(lists.scores, experts, used, choices, lists.best);
    for (int rank = 0; rank < used; rank++)
        weights[rank] = lists.shares[choices[rank]];
    if (!options->normalize)
        return;
    float total = fmaxf(sum_of(weights, used), SMALLEST_ROUTING_TOTAL);
    EACH_VECTOR(i, lanes, used) { store_lanes(weights + i, load_lanes(weights + i, lanes) / total, lanes); }
}

void ISA(resolve_route)(struct kernel *kernel, UNUSED int64_t max_rows) {
    kernel->compute_row = route;
    kernel->scratch_bytes = 5 * last_size(kernel->node->inputs[0]) * sizeof(float);
}
