/* The passes over a whole vocabulary, which each backend supplies. The samplers are written once, on top of them.
 *
 * A token's weight is its probability relative to the best token's, in fixed point. Sums of weights are so exact in any
 * order, and a backend that sorts agrees to the bit with one that does not. */
#pragma once

#include "sample/team.h"

enum { WEIGHT_BITS = 40, MAX_VOCABULARY = 1 << (62 - WEIGHT_BITS) };

/* A weight is 2^(x + WEIGHT_BITS) for x = max(logit - peak, LOWEST_LOG_WEIGHT) * (float)M_LOG2E. The nearest integer to
 * x becomes the exponent, and this polynomial, with no fused operations, gives 2 to the rest. */
#define LOWEST_LOG_WEIGHT -32.0f
#define POWER_OF_TWO(rest)                        \
    (1 + (rest) *                                 \
             (0.693147181f +                      \
              (rest) * (0.240226507f +            \
                        (rest) * (0.0555041087f + \
                                  (rest) * (0.00961812911f + (rest) * (0.00133335581f + (rest) * 0.000154035304f))))))

/* Weights are kept as floats, of which only the whole part counts. */
INLINE int64_t amount_of(float weight) { return (int64_t)weight; }

#ifdef TEAM_IS_ONE_THREAD
/* An entry is better than another if its key is higher, or equal with a lower index. A key of minus infinity marks one
 * that is absent. The selections write ascending indices, and return how many. */
struct selection {
    /* NaN if any key is. */
    float (*peak)(const float *keys, int32_t count);
    void (*weigh)(const float *logits, int32_t count, float peak, float *weights);
    /* The entries whose keys are at least `floor`, which is finite. */
    int32_t (*above)(const float *keys, int32_t count, float floor, int32_t *indices);
    /* The fewest best entries whose weights reach `wanted`, which is at least 1, or else all. With no weights, each
     * counts as 1. `spare` has room for 2 * count numbers. */
    int32_t (*best)(const float *keys, const float *weights, int32_t count, int64_t wanted, int32_t *indices,
                    int32_t *spare);
};
#endif
