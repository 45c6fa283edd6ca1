/* Elementary functions of vectors. */
#pragma once

#include "cpu/kernels/vector.h"

/* The terms start with that of the highest power. */
#define POLYNOMIAL(x, ...) polynomial(x, (const float[]){__VA_ARGS__}, sizeof (float[]){__VA_ARGS__} / sizeof(float))

INLINE reals polynomial(reals x, const float *terms, int count) {
    reals result = splat(terms[0]);
    UNROLLED
    for (int term = 1; term < count; term++)
        result = multiply_add(result, x, splat(terms[term]));
    return result;
}

INLINE reals magnitude_of(reals x) { return (reals)((words)x & 0x7fffffff); }

INLINE reals round_down(reals x) {
    reals whole = to_reals(__builtin_convertvector(choose(magnitude_of(x) < 0x1p23f, x, splat(0)), integers));
    return choose(magnitude_of(x) < 0x1p23f, whole + to_reals(whole > x), x);
}

/* Within 3e-7, relatively. Results near the smallest normal float become 0. */
INLINE reals exponential(reals x) {
    x = minimum(splat(89), maximum(splat(-87.5f), x));
    reals shifted = multiply_add(x, splat(M_LOG2E), splat(ROUNDING_SHIFT)), power = shifted - ROUNDING_SHIFT;
    /* x = power * ln 2 + rest, with ln 2 in two parts so that the first product is exact. */
    reals rest = multiply_add(power, splat(0x1.62e4p-1 - M_LN2), multiply_add(power, splat(-0x1.62e4p-1f), x));

    /* Twice the Taylor series, times 2^(power - 1), which unlike 2^power is finite for every finite result. */
    reals series = POLYNOMIAL(rest, 2.0f / 720, 2.0f / 120, 2.0f / 24, 2.0f / 6, 1, 2, 2);
    return series * (reals)(((words)shifted + 126) << 23);
}

/* ln(1 + x) for x from -1/2 to 1, by the series of twice the inverse hyperbolic tangent. */
INLINE reals logarithm_near_one(reals x) {
    reals ratio = x / (2 + x);
    return ratio * POLYNOMIAL(ratio * ratio, 2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2);
}

INLINE reals logarithm(reals x) {
    integers is_subnormal = x < 0x1p-126f;
    words bits = (words)choose(is_subnormal, x * 0x1p24f, x);
    /* x = 2^power * rest, with the rest within a factor of the root of 2 from 1. */
    integers power = (integers)(bits - (words)splat(M_SQRT1_2)) >> 23;
    reals rest = (reals)(bits - ((words)power << 23));
    reals result = multiply_add(to_reals(power - (is_subnormal & 24)), splat(M_LN2), logarithm_near_one(rest - 1));
    return choose(x > 0, choose(x < INFINITY, result, x), choose(x == 0, splat(-INFINITY), splat(NAN)));
}

INLINE reals sigmoid(reals x) { return 1 / (1 + exponential(-x)); }
INLINE reals softplus(reals x) { return maximum(splat(0), x) + logarithm_near_one(exponential(-magnitude_of(x))); }

INLINE reals hyperbolic_tangent(reals x) {
    /* Near zero the general form cancels, and the series is exact enough. */
    reals square = x * x, series = POLYNOMIAL(square, -17.0f / 315, 2.0f / 15, -1.0f / 3);
    return choose(square < 0.04f, multiply_add(series * square, x, x), 1 - 2 / (1 + exponential(x + x)));
}

/* The standard normal distribution function, within 1e-7: formula 26.2.17 of Abramowitz and Stegun's handbook. */
INLINE reals normal_distribution(reals x) {
    const float peak = M_2_SQRTPI * M_SQRT1_2 / 2;
    reals t = 1 / multiply_add(magnitude_of(x), splat(0.2316419f), splat(1));
    reals tail = POLYNOMIAL(t, 1.330274429 * peak, -1.821255978 * peak, 1.781477937 * peak, -0.356563782 * peak,
                            0.319381530 * peak);
    tail *= t * exponential(-0.5f * x * x);
    return choose(x < 0, tail, 1 - tail);
}
