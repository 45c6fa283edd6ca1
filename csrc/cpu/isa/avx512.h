/* The primitives of portable.h for AVX-512 with VNNI. */
#pragma once

#ifdef INTRINSICS_HEADER /* tests run this file on processors that lack the instructions */
#include INTRINSICS_HEADER
#define PIN(vector) (void)(vector)
#else
#include <immintrin.h>
#define PIN(vector) __asm__ volatile("" : "+v"(vector))
#endif

enum { LANES = 16, VECTOR_REGISTERS = 32, DOT_TAKES_SIGNED_CODES = false };

#include "cpu/isa/types.h"
#include "cpu/isa/x86_look_up.h"

INLINE reals multiply_add(reals a, reals b, reals c) { return _mm512_fmadd_ps(a, b, c); }
INLINE reals maximum(reals a, reals b) { return _mm512_max_ps(a, b); }
INLINE reals minimum(reals a, reals b) { return _mm512_min_ps(a, b); }
INLINE integers maximum_integers(integers a, integers b) { return (integers)_mm512_max_epi32((__m512i)a, (__m512i)b); }

INLINE reals load_first(const float *source, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, source); }
INLINE void store_first(float *target, reals values, int count) {
    _mm512_mask_storeu_ps(target, (1u << count) - 1, values);
}

INLINE reals low_half(words halves) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)halves)); }
INLINE reals high_half(words halves) { return low_half(halves >> 16); }
INLINE reals load_halves(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }

INLINE void store_halves(uint16_t *target, reals values) {
    _mm256_storeu_si256((void *)target, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_bytes(int8_t *target, integers values) {
    _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE words load_bytes(const void *source) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(source)); }
INLINE integers load_signed_bytes(const void *source) {
    return (integers)_mm512_cvtepi8_epi32(_mm_loadu_si128(source));
}

INLINE integers load_shorts(const int16_t *source) {
    return (integers)_mm512_cvtepi16_epi32(_mm256_loadu_si256((const void *)source));
}

INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

INLINE words repeat_byte(words bytes, int index) {
    words order = ((words){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + index) * 0x01010101;
    return (words)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)order);
}

INLINE words look_up_word(const uint32_t *table, const void *indices) {
    __m256i low = look_up_eight(table, indices), high = look_up_eight(table, (const uint32_t *)indices + 8);
    return (words)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE void load_transposed(const char *source, size_t row_stride, words result[4]) {
    __m512i rows[4];
    UNROLLED
    for (int row = 0; row < 4; row++) {
        const char *first = source + row * row_stride;
        rows[row] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)first));
        rows[row] = _mm512_inserti32x4(rows[row], _mm_loadu_si128((const void *)(first + 4 * row_stride)), 1);
        rows[row] = _mm512_inserti32x4(rows[row], _mm_loadu_si128((const void *)(first + 8 * row_stride)), 2);
        rows[row] = _mm512_inserti32x4(rows[row], _mm_loadu_si128((const void *)(first + 12 * row_stride)), 3);
    }
    __m512i low_01 = _mm512_unpacklo_epi32(rows[0], rows[1]), high_01 = _mm512_unpackhi_epi32(rows[0], rows[1]);
    __m512i low_23 = _mm512_unpacklo_epi32(rows[2], rows[3]), high_23 = _mm512_unpackhi_epi32(rows[2], rows[3]);
    result[0] = (words)_mm512_unpacklo_epi64(low_01, low_23);
    result[1] = (words)_mm512_unpackhi_epi64(low_01, low_23);
    result[2] = (words)_mm512_unpacklo_epi64(high_01, high_23);
    result[3] = (words)_mm512_unpackhi_epi64(high_01, high_23);
}

INLINE words pair_of_bytes(words bytes, int first, int second) {
    words order =
        (words){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01000100 + (first << 8 | second << 24);
    return (words)_mm512_srai_epi16(_mm512_shuffle_epi8((__m512i)bytes, (__m512i)order), 8);
}

INLINE integers pair_dot(integers total, words a, words b) {
    return (integers)_mm512_dpwssd_epi32((__m512i)total, (__m512i)a, (__m512i)b);
}

INLINE words dot_continue(words partial, words codes, const char *run, int quad) {
    return (words)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, (__m512i)splat_word(run + 4 * quad));
}

#include "cpu/isa/wide_sums.h"
