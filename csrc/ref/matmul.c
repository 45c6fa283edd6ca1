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
        int64_t matrix = choices ? choices[vector] : 0;
        if (matrix < 0 || matrix >= weight->matrices) {
            row.step->bad_index = node;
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

/* NaN ranks with minus infinity, so that the order is total and no expert is chosen twice. */
static bool outranks(const float *logits, int64_t a, int64_t b) {
    float first = fmaxf(logits[a], -INFINITY), second = fmaxf(logits[b], -INFINITY);
    return first > second || (first == second && a < b);
}

void ref_moe_route(const pyllm_tensor *node, struct row row) {
    const pyllm_route_options *options = &node->options.route;
    const float *logits = input_row(node, 0, row);
    int64_t experts = last_size(node->inputs[0]);
    int32_t *choices = result_row(node, row);
    float *weights = (float *)choices + options->used;

    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t rank = 0;
        for (int64_t other = 0; other < experts; other++)
            rank += outranks(logits, other, expert);
        if (rank < options->used)
            choices[rank] = expert;
    }
    double peak = logits[choices[0]], total = 0, chosen_total = 0;
    for (int64_t expert = 0; expert < experts; expert++)
        total += exp(logits[expert] - peak);
    for (int rank = 0; rank < options->used; rank++) {
        double logit = logits[choices[rank]];
        chosen_total += weights[rank] = options->sigmoid ? 1 / (1 + exp(-logit)) : exp(logit - peak) / total;
    }
    for (int rank = 0; options->normalize && rank < options->used; rank++)
        weights[rank] /= fmax(chosen_total, SMALLEST_ROUTING_TOTAL);
}
