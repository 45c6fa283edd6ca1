/* Rounds groups of weights for given scales: the inner loop of the encoders.
 *
 * Each lane has a group of its own, and nothing is fused, so every instruction set gives the same bits. */
#pragma once

#include "cpu/kernels/kernels.h"
#include "quant/search.h"

enum { LARGEST_GROUP = 32 };

struct groups {
    int size;
    reals values[LARGEST_GROUP], weights[LARGEST_GROUP];
    reals total_weight, total_value, total_square; /* weighted */
};

/* A value stands for scale * level + shift. */
struct line {
    reals scale, shift;
};

/* Weighted sums, from which follow the error of any line, and the best one. */
struct sums {
    reals level, square, product;
};

struct choices {
    integers codes[LARGEST_GROUP], entries[LARGEST_GROUP / 4];
};

/* Takes the nearest levels on a line. `choices` may be NULL. */
struct sums ISA(fit)(const struct search *search, const struct groups *groups, struct line line,
                     struct choices *choices);

INLINE reals quotient_or_zero(reals a, reals b) { return choose(b != 0, a / b, splat(0)); }

/* NaN gives `lowest`. */
INLINE reals nearest_within(reals values, float lowest, float highest) {
    return minimum(maximum(values, splat(lowest)), splat(highest)) + ROUNDING_SHIFT - ROUNDING_SHIFT;
}
