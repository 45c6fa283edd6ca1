/* The primitives of portable.h for AArch64 NEON with the dot-product instructions. */
#pragma once

#include <arm_neon.h>

enum { LANES = 4, VECTOR_REGISTERS = 32, DOT_TAKES_SIGNED_CODES = true };

#include "cpu/isa/types.h"

#define PIN(vector) __asm__ volatile("" : "+w"(vector))

INLINE reals multiply_add(reals a, reals b, reals c) { return vfmaq_f32(c, a, b); }
INLINE reals maximum(reals a, reals b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE reals minimum(reals a, reals b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE integers maximum_integers(integers a, integers b) { return vmaxq_s32(a, b); }

INLINE reals load_first(const float *source, int count) {
    return (reals){source[0], count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
}

INLINE void store_first(float *target, reals values, int count) {
    UNROLLED
    for (int lane = 0; lane < LANES - 1; lane++)
        if (lane < count)
            target[lane] = values[lane];
}

INLINE reals low_half(words halves) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(halves))); }
INLINE reals high_half(words halves) { return vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32(halves, 16))); }
INLINE reals load_halves(const void *source) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(source))); }
INLINE void store_halves(uint16_t *target, reals values) {
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

INLINE void store_bytes(int8_t *target, integers values) {
    int16x4_t narrow = vmovn_s32(values);
    int8x8_t bytes = vmovn_s16(vcombine_s16(narrow, narrow));
    memcpy(target, &bytes, LANES);
}

INLINE words load_bytes(const void *source) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)splat_word(source)))));
}

INLINE integers load_signed_bytes(const void *source) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_word(source)))));
}

INLINE integers load_shorts(const int16_t *source) { return vmovl_s16(vld1_s16(source)); }

INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE words repeat_byte(words bytes, int index) {
    return (words)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)(((words){0, 4, 8, 12} + index) * 0x01010101));
}

INLINE words look_up_word(const uint32_t *table, const void *indices) {
    const uint32_t *lanes = indices;
    return (words){table[lanes[0]], table[lanes[1]], table[lanes[2]], table[lanes[3]]};
}

INLINE void load_transposed(const char *source, size_t row_stride, words result[4]) {
    words rows[4];
    UNROLLED
    for (int row = 0; row < 4; row++)
        memcpy(&rows[row], source + row * row_stride, sizeof(words));
    words low_02 = vzip1q_u32(rows[0], rows[2]), high_02 = vzip2q_u32(rows[0], rows[2]);
    words low_13 = vzip1q_u32(rows[1], rows[3]), high_13 = vzip2q_u32(rows[1], rows[3]);
    result[0] = vzip1q_u32(low_02, low_13);
    result[1] = vzip2q_u32(low_02, low_13);
    result[2] = vzip1q_u32(high_02, high_13);
    result[3] = vzip2q_u32(high_02, high_13);
}

INLINE words pair_of_bytes(words bytes, int first, int second) {
    words order = (words){0, 4, 8, 12} * 0x01000100 + (first << 8 | second << 24);
    return (words)vshrq_n_s16((int16x8_t)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)order), 8);
}

INLINE integers pair_dot(integers total, words a, words b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return total + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

/* One load serves four quads, because the instruction picks its lane. */
INLINE words dot_continue(words partial, words codes, const char *run, int quad) {
    int8x16_t activations = vld1q_s8((const int8_t *)run + quad / 4 * 16);
    switch (quad % 4) {
    case 0: return (words)vdotq_laneq_s32((integers)partial, (int8x16_t)codes, activations, 0);
    case 1: return (words)vdotq_laneq_s32((integers)partial, (int8x16_t)codes, activations, 1);
    case 2: return (words)vdotq_laneq_s32((integers)partial, (int8x16_t)codes, activations, 2);
    default: return (words)vdotq_laneq_s32((integers)partial, (int8x16_t)codes, activations, 3);
    }
}

#include "cpu/isa/wide_sums.h"
