/* 16-bit floats, one at a time. */
#pragma once

#include <math.h>
#include <string.h>

#include "base/common.h"

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float bfloat_to_float(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

INLINE float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    uint32_t subnormal = float_bits((float)magnitude * 0x1p-24f);
    uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7c00 ? 255u - 31 : 127u - 15) << 23);
    return float_from_bits(sign | (magnitude < 0x0400 ? subnormal : rebiased));
}

/* These round to nearest, ties to even. */
INLINE uint16_t bfloat_from_float(float value) {
    uint32_t bits = float_bits(value);
    return isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE uint16_t half_from_float(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000, magnitude = float_bits(value) & 0x7fffffff;
    if (magnitude >= float_bits(0x1p16f))
        return sign | (isnan(value) ? 0x7e00 : 0x7c00);
    if (magnitude < float_bits(0x1p-14f)) /* beside 0.5, a float's last place is a subnormal half's */
        return sign | (float_bits(fabsf(value) + 0.5f) - float_bits(0.5f));
    uint32_t rounded = magnitude + 0xfff + (magnitude >> 13 & 1);
    return sign | (rounded - ((127u - 15) << 23)) >> 13;
}
