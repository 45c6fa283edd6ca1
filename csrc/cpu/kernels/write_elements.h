/* Stores floats in a cache's type. */
#pragma once

#include "cpu/kernels/kernels.h"
#include "quant/half.h"

INLINE void write_elements(pyllm_type type, const float *source, int count, void *page, int64_t offset, int stride) {
    if (type == PYLLM_F32) {
        for (int i = 0; i < count; i++)
            ((float *)page)[offset + i * stride] = source[i];
        return;
    }
    uint16_t *target = (uint16_t *)page + offset;
    EACH_VECTOR(i, lanes, count) {
        reals saturated = minimum(splat(HALF_MAX), maximum(splat(-HALF_MAX), load_lanes(source + i, lanes)));
        uint16_t halves[LANES];
        store_halves(stride == 1 ? target + i : halves, saturated); /* rows of values have room for whole vectors */
        for (int lane = 0; stride > 1 && lane < lanes; lane++)
            target[(i + lane) * stride] = halves[lane];
    }
}
