/* The reductions that routing shares with reductions.c. */
#pragma once

#include "cpu/kernels/kernels.h"

INLINE float sum_of(const float *x, int count) {
    reals total = {0};
    EACH_VECTOR(i, lanes, count) { total += load_lanes(x + i, lanes); }
    return sum_lanes(total);
}

INLINE void softmax_of(const float *x, int count, float *result) {
    reals peaks = splat(-INFINITY), total = {0};
    EACH_VECTOR(i, lanes, count) { peaks = maximum(keep_lanes(load_lanes(x + i, lanes), lanes, -INFINITY), peaks); }
    float peak = largest_lane(peaks);
    EACH_VECTOR(i, lanes, count) {
        reals term = keep_lanes(exponential(load_lanes(x + i, lanes) - peak), lanes, 0);
        store_lanes(result + i, term, lanes);
        total += term;
    }
    scale_vector(result, 1 / sum_lanes(total), result, count);
}
