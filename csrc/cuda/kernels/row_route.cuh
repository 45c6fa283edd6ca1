// The choice of experts. Part of chain.cu.
#pragma once

#include "cuda/kernels/row_arithmetic.cuh"

// NaN ranks with minus infinity, and ties go by index, so that no two have the same rank.
DEVICE int rank_of(const float *scores, int count, int index) {
    float own = fmaxf(scores[index], -INFINITY);
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < count; other++) {
        float theirs = fmaxf(scores[other], -INFINITY);
        rank += theirs > own || (theirs == own && other < index);
    }
    return rank;
}

DEVICE float sum_in_order(const float *terms, int count) {
    float total = 0;
    for (int index = 0; index < count; index++)
        total += terms[index];
    return total;
}

DEVICE void keep_best_groups(const pyllm_route_options &options, int experts, float *scores, float *best,
                             float *totals) {
    int size = experts / options.groups;
    IN_PARALLEL(expert, experts) {
        int first = expert / size * size;
        best[first + rank_of(scores + first, size, expert - first)] = scores[expert];
    }
    __syncthreads();
    IN_PARALLEL(group, options.groups) { totals[group] = sum_in_order(best + group * size, options.group_terms); }
    __syncthreads();
    IN_PARALLEL(expert, experts) {
        if (rank_of(totals, options.groups, expert / size) >= options.groups_used)
            scores[expert] = -INFINITY;
    }
    __syncthreads();
}

DEVICE void route(const Row &row) {
    const pyllm_route_options &options = row.op.options.route;
    const float *logits = row.input(0), *bias = row.op.input_elements[1] ? row.input(1) : nullptr;
    int experts = row.op.input_elements[0], *choices = row.result<int>();
    float *shares = row.op.workspace.at(row.index), *scores = shares + experts, *best = scores + experts;

    if (options.sigmoid)
        IN_PARALLEL(expert, experts) { shares[expert] = sigmoid(logits[expert]); }
    else if (const Crew crew(experts, 1); crew.parts > 1 || warp_number() == 0)
        crew.softmax(logits, shares);
    __syncthreads();
    // Where only their order matters, logits tell apart what rounds to the same share.
    IN_PARALLEL(expert, experts) {
        scores[expert] = bias ? shares[expert] + bias[expert] : options.groups > 1 ? shares[expert] : logits[expert];
    }
    __syncthreads();
    if (options.groups > 1)
        keep_best_groups(options, experts, scores, best, best + experts);

    IN_PARALLEL(expert, experts) {
        if (int rank = rank_of(scores, experts, expert); rank < options.used)
            choices[rank] = expert, best[rank] = shares[expert];
    }
    __syncthreads();
    IN_PARALLEL(rank, options.used) {
        float total = options.normalize ? fmaxf(sum_in_order(best, options.used), SMALLEST_ROUTING_TOTAL) : 1;
        row.result()[options.used + rank] = best[rank] / total;
    }
}
