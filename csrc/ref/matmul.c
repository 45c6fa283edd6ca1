/* Products with a weight or with chosen experts, and the choice of those. */
#include <math.h>

#include "quant/codec.h"
#include "ref/ref.h"

void ref_matmul(const pyllm_tensor *node, struct row row) {
    const pyllm_weight *weight = node->inputs[0]->weight;
    const pyllm_tensor *x = node->inputs[1];
    const int32_t *choices = node->op == PYLLM_OP_EXPERT_MATMUL ? input_row(node, 2, row) : NULL;
    float *result = result_row(node, row);
    float *weights = (float *)row.scratch, *activations = weights + weight->columns;

    for (int64_t vector = 0; vector < row_vectors(node); vector++) {
        int64_t matrix = choices ? choices[vector] : vector % weight->matrices;
        if (matrix < 0 || matrix >= weight->matrices) {
            report_bad_index(row.step, node);
            return;
        }
        /* A single vector serves all of a token's experts. */
        size_t offset = vector % row_vectors(x) * pyllm_row_bytes(x->layout.type, weight->columns);
        decode_row(x->layout.type, (const char *)input_row(node, 1, row) + offset, activations, weight->columns);
        for (int64_t output = 0; output < weight->rows; output++) {
            weight_decode_row(weight, matrix, output, weights);
            double total = 0;
            for (int64_t i = 0; i < weight->columns; i++)
                total += (double)weights[i] * activations[i];
            *result++ = total;
        }
    }
}

/* NaN ranks with minus infinity, and ties go by index, so that no two have the same rank. */
static int64_t rank_of(const double *scores, int64_t count, int64_t index) {
    int64_t rank = 0;
    for (int64_t other = 0; other < count; other++) {
        double own = fmax(scores[index], -INFINITY), theirs = fmax(scores[other], -INFINITY);
        rank += theirs > own || (theirs == own && other < index);
    }
    return rank;
}

static void keep_best_groups(const pyllm_route_options *options, double *scores, int64_t experts, double *totals) {
    int64_t size = experts / options->groups;
    for (int64_t group = 0; group < options->groups; group++) {
        totals[group] = 0;
        for (int64_t member = 0; member < size; member++)
            if (rank_of(scores + group * size, size, member) < options->group_terms)
                totals[group] += scores[group * size + member];
    }
    for (int64_t expert = 0; expert < experts; expert++)
        if (rank_of(totals, options->groups, expert / size) >= options->groups_used)
            scores[expert] = -INFINITY;
}

void ref_moe_route(const pyllm_tensor *node, struct row row) {
    const pyllm_route_options *options = &node->options.route;
    const float *logits = input_row(node, 0, row), *bias = node->inputs[1] ? input_row(node, 1, row) : NULL;
    int64_t experts = last_size(node->inputs[0]);
    int32_t *choices = result_row(node, row);
    float *weights = (float *)choices + options->used;
    double *shares = (double *)row.scratch, *scores = shares + experts;

    double peak = -INFINITY, total = 0, chosen_total = 0;
    for (int64_t expert = 0; expert < experts; expert++)
        peak = logits[expert] > peak ? logits[expert] : peak; /* GCC 12 for Arm crashes on fmax() here */
    for (int64_t expert = 0; expert < experts; expert++)
        total += exp(logits[expert] - peak);
    for (int64_t expert = 0; expert < experts; expert++) {
        shares[expert] = options->sigmoid ? 1 / (1 + exp(-logits[expert])) : exp(logits[expert] - peak) / total;
        /* Where only their order matters, logits tell apart what rounds to the same share. */
        scores[expert] = bias ? shares[expert] + bias[expert] : options->groups > 1 ? shares[expert] : logits[expert];
    }
    if (options->groups > 1)
        keep_best_groups(options, scores, experts, scores + experts);
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t rank = rank_of(scores, experts, expert);
        if (rank < options->used) {
            choices[rank] = expert;
            chosen_total += weights[rank] = shares[expert];
        }
    }
    for (int rank = 0; options->normalize && rank < options->used; rank++)
        weights[rank] /= fmax(chosen_total, SMALLEST_ROUTING_TOTAL);
}
