#include "sample/candidates.h"

TEAMED int32_t index_of(const struct candidates *candidates, int32_t token) {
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

TEAMED float *editable_logits(struct candidates *candidates) {
    if (candidates->logits != candidates->own_logits)
        TOGETHER(index, candidates->count) { candidates->own_logits[index] = candidates->logits[index]; }
    candidates->logits = candidates->own_logits;
    candidates->is_peak_stale = true;
    return candidates->own_logits;
}

TEAMED int64_t weigh(struct candidates *candidates) {
    candidates->selection->weigh(candidates->logits, candidates->count, candidates->peak, candidates->weights);
    int64_t total = 0;
    TOGETHER(index, candidates->count) { total += amount_of(candidates->weights[index]); }
    return team_sum(total);
}

TEAMED int32_t select_above(struct candidates *candidates, const float *keys, double floor) {
    float lowest = fmin(fmax(floor, (double)-FLT_MAX), (double)FLT_MAX);
    return candidates->selection->above(keys, candidates->count, lowest, candidates->indices);
}

TEAMED int32_t select_best(struct candidates *candidates, const float *keys, const float *weights, int64_t wanted) {
    return candidates->selection->best(keys, weights, candidates->count, larger(wanted, 1), candidates->indices,
                                       candidates->spare);
}

TEAMED void keep(struct candidates *candidates, int32_t selected, const float *keys, int32_t least) {
    if (selected < larger(least, 1))
        selected = select_best(candidates, keys, NULL, least);
    if (selected == candidates->count)
        return;
    /* One thread can move them down in place. */
    float *logits = team_size() > 1 ? (float *)candidates->spare : candidates->own_logits;
    int32_t *tokens = team_size() > 1 ? candidates->spare + selected : candidates->own_tokens;
    TOGETHER(index, selected) {
        logits[index] = candidates->logits[candidates->indices[index]];
        tokens[index] = token_at(candidates, candidates->indices[index]);
    }
    TOGETHER(index, team_size() > 1 ? selected : 0) {
        candidates->own_logits[index] = logits[index];
        candidates->own_tokens[index] = tokens[index];
    }
    candidates->is_peak_stale |= keys != candidates->logits;
    candidates->logits = candidates->own_logits;
    candidates->tokens = candidates->own_tokens;
    candidates->count = selected;
}

TEAMED void keep_best(struct candidates *candidates, int64_t count) {
    if (count < candidates->count)
        keep(candidates, select_best(candidates, candidates->logits, NULL, count), candidates->logits, 1);
}

TEAMED void drop_absent(struct candidates *candidates) {
    keep(candidates, select_above(candidates, candidates->logits, -INFINITY), candidates->logits, 1);
}

TEAMED int32_t rank_best(struct candidates *candidates, int32_t count) {
    int32_t found = select_best(candidates, candidates->logits, NULL, count), *unranked = candidates->spare;
    float *logits = (float *)unranked + found;
    TOGETHER(own, found) { logits[own] = candidates->logits[unranked[own] = candidates->indices[own]]; }
    TOGETHER(own, found) {
        int32_t rank = 0;
        for (int32_t other = 0; other < found; other++)
            rank += (logits[other] > logits[own]) | ((logits[other] == logits[own]) & (other < own));
        candidates->indices[rank] = unranked[own];
    }
    return found;
}
