#include "sample/candidates.h"

#include <string.h>

int32_t index_of(const struct candidates *candidates, int32_t token) {
    if (!candidates->tokens)
        return token >= 0 && token < candidates->count ? token : -1;
    int32_t low = 0, high = candidates->count;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (candidates->tokens[middle] < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low < candidates->count && candidates->tokens[low] == token ? low : -1;
}

float *editable_logits(struct candidates *candidates) {
    if (candidates->logits != candidates->own_logits)
        candidates->logits = memcpy(candidates->own_logits, candidates->logits, candidates->count * sizeof(float));
    candidates->is_peak_stale = true;
    return candidates->own_logits;
}

int64_t weigh(struct candidates *candidates) {
    candidates->selection->weigh(candidates->logits, candidates->count, candidates->peak, candidates->weights);
    int64_t total = 0;
    for (int32_t index = 0; index < candidates->count; index++)
        total += amount_of(candidates->weights[index]);
    return total;
}

int32_t select_above(struct candidates *candidates, const float *keys, double floor) {
    float lowest = fmin(fmax(floor, -FLT_MAX), FLT_MAX);
    return candidates->selection->above(keys, candidates->count, lowest, candidates->indices);
}

int32_t select_best(struct candidates *candidates, const float *keys, const float *weights, int64_t wanted) {
    return candidates->selection->best(keys, weights, candidates->count, larger(wanted, 1), candidates->indices,
                                       candidates->spare);
}

void keep(struct candidates *candidates, int32_t selected, const float *keys, int32_t least) {
    if (selected < larger(least, 1))
        selected = select_best(candidates, keys, NULL, least);
    if (selected == candidates->count)
        return;
    for (int32_t index = 0; index < selected; index++) {
        candidates->own_logits[index] = candidates->logits[candidates->indices[index]];
        candidates->own_tokens[index] = token_at(candidates, candidates->indices[index]);
    }
    candidates->is_peak_stale |= keys != candidates->logits;
    candidates->logits = candidates->own_logits;
    candidates->tokens = candidates->own_tokens;
    candidates->count = selected;
}

void keep_best(struct candidates *candidates, int64_t count) {
    if (count < candidates->count)
        keep(candidates, select_best(candidates, candidates->logits, NULL, count), candidates->logits, 1);
}

void drop_absent(struct candidates *candidates) {
    keep(candidates, select_above(candidates, candidates->logits, -INFINITY), candidates->logits, 1);
}

int32_t rank_best(struct candidates *candidates, int32_t count) {
    const float *logits = candidates->logits;
    int32_t *indices = candidates->indices, found = select_best(candidates, logits, NULL, count);
    for (int32_t done = 1; done < found; done++) {
        int32_t index = indices[done], rank = done;
        for (; rank > 0 && logits[indices[rank - 1]] < logits[index]; rank--)
            indices[rank] = indices[rank - 1];
        indices[rank] = index;
    }
    return found;
}
