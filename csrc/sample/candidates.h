/* The tokens that are still in the running, as they pass from one sampler to the next. */
#pragma once

#include <float.h>
#include <math.h>

#include "pyllm.h"
#include "sample/scratch.h"
#include "sample/selection.h"

/* Candidates stay in the order of their ids, and are never sorted. One whose logit is minus infinity is absent. */
struct candidates {
    const struct selection *selection;
    int32_t vocabulary_size, count;
    const float *logits;   /* the model's own, until a sampler changes any */
    const int32_t *tokens; /* NULL while there is one for each token */
    float peak;
    bool is_peak_stale;

    /* Each has room for the vocabulary, and `spare` for twice that and for LONGEST_REPEAT. */
    float *own_logits, *weights, *keys;
    int32_t *own_tokens, *indices, *spare;
};

INLINE int32_t token_at(const struct candidates *candidates, int32_t index) {
    return candidates->tokens ? candidates->tokens[index] : index;
}

/* -1 for a token that is no candidate. */
TEAMED int32_t index_of(const struct candidates *candidates, int32_t token);

TEAMED float *editable_logits(struct candidates *candidates);

/* Fills in the weights, and returns their sum. */
TEAMED int64_t weigh(struct candidates *candidates);

/* These two fill in `indices`, and return how many they are. */
TEAMED int32_t select_above(struct candidates *candidates, const float *keys, double floor);
TEAMED int32_t select_best(struct candidates *candidates, const float *keys, const float *weights, int64_t wanted);

/* Keeps the `selected`, or if they are too few, the `least` with the best keys. */
TEAMED void keep(struct candidates *candidates, int32_t selected, const float *keys, int32_t least);
TEAMED void keep_best(struct candidates *candidates, int64_t count);
TEAMED void drop_absent(struct candidates *candidates);

/* Puts up to `count` of the best in `indices`, best first. */
TEAMED int32_t rank_best(struct candidates *candidates, int32_t count);

/* The natural logarithm of the best candidate's probability, given the sum of the weights. */
INLINE double log_of_best(int64_t total) { return -log(ldexp((double)total, -WEIGHT_BITS)); }
