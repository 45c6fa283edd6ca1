/* The vector operations that kernels use, built on one instruction set's primitives.
 *
 * Every file in this folder is compiled once for each instruction set, with PRIMITIVES naming its header in isa/. */
#pragma once

#include <math.h>

#include PRIMITIVES

/* Visits `count` elements a vector at a time. `lanes` is less than LANES only in the last, which so gets the same
 * arithmetic as the others. */
#define EACH_VECTOR(index, lanes, count) \
    for (int index = 0, lanes; (lanes = smaller(LANES, (count) - index)) > 0; index += LANES)

INLINE reals splat(float value) { return value - (reals){0}; }

/* Two floats, over and over. */
INLINE reals splat_pair(const float *source) {
    uint64_t pair, zeros __attribute__((vector_size(sizeof(reals)))) = {0};
    memcpy(&pair, source, sizeof pair);
    return (reals)(pair + zeros);
}

INLINE words load_words(const void *source) {
    words result;
    memcpy(&result, source, sizeof result);
    return result;
}

INLINE void store_words(void *target, words values) { memcpy(target, &values, sizeof values); }
INLINE reals load(const float *source) { return (reals)load_words(source); }
INLINE void store(float *target, reals values) { store_words(target, (words)values); }

INLINE reals load_lanes(const float *source, int lanes) {
    return __builtin_expect(lanes == LANES, 1) ? load(source) : load_first(source, lanes);
}

INLINE void store_lanes(float *target, reals values, int lanes) {
    if (__builtin_expect(lanes == LANES, 1))
        store(target, values);
    else
        store_first(target, values, lanes);
}

/* Into level 2, which can have more requests outstanding than level 1. */
INLINE void prefetch_lines(const char *start, int bytes) {
    UNROLLED
    for (int offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(start + offset, 0, 2);
}

/* Into level 1, for lines that are in level 2 by now. */
INLINE void prefetch_near(const char *start, int bytes) {
    UNROLLED
    for (int offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(start + offset, 0, 3);
}

INLINE reals to_reals(integers values) { return __builtin_convertvector(values, reals); }

INLINE integers lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (integers)load_words(numbers);
}

/* `mask` is the result of a comparison. */
INLINE reals choose(integers mask, reals if_true, reals if_false) {
    return (reals)((mask & (integers)if_true) | (~mask & (integers)if_false));
}

INLINE reals keep_lanes(reals values, int lanes, float others) {
    return lanes == LANES ? values : choose(lane_numbers() < lanes, values, splat(others));
}

/* Lane i takes lane indices[i] of `a` followed by `b`. The indices must fold to constants. */
INLINE reals shuffle(reals a, reals b, integers indices) {
#ifdef __clang__
    reals result;
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = indices[lane] < LANES ? a[indices[lane]] : b[indices[lane] - LANES];
    return result;
#else
    return __builtin_shuffle(a, b, indices);
#endif
}

INLINE reals swap_lanes(reals values, int distance) { return shuffle(values, values, lane_numbers() ^ distance); }
INLINE reals alternate_lanes(reals a, reals b, int first) { return shuffle(a, b, 2 * lane_numbers() + first); }

/* Defines a function that combines all lanes, in a fixed order. */
#define DEFINE_REDUCTION(name, vector, scalar, combination)           \
    INLINE scalar name(vector a) {                                    \
        UNROLLED                                                      \
        for (int level = 1; level <= __builtin_ctz(LANES); level++) { \
            vector b = (vector)swap_lanes((reals)a, LANES >> level);  \
            a = combination;                                          \
        }                                                             \
        return a[0];                                                  \
    }

DEFINE_REDUCTION(sum_lanes, reals, float, a + b)
DEFINE_REDUCTION(sum_integer_lanes, integers, int32_t, a + b)
DEFINE_REDUCTION(largest_lane, reals, float, maximum(a, b))
DEFINE_REDUCTION(largest_integer_lane, integers, int32_t, maximum_integers(a, b))

/* Added to a float below 2^22, this rounds it to an integer, which then stands in the low bits. */
#define ROUNDING_SHIFT 0x1.8p23f

INLINE integers round_to_integers(reals values) {
    return (integers)((words)(values + ROUNDING_SHIFT) - (words)splat(ROUNDING_SHIFT));
}
