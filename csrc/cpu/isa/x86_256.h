/* The primitives that AVX2 and AVX-VNNI share: all but the dot products. */
#pragma once

#include <immintrin.h>

enum { LANES = 8, VECTOR_REGISTERS = 16, DOT_TAKES_SIGNED_CODES = false };

#include "cpu/isa/types.h"
#include "cpu/isa/x86_look_up.h"

#define PIN(vector) __asm__ volatile("" : "+x"(vector))

INLINE reals multiply_add(reals a, reals b, reals c) { return _mm256_fmadd_ps(a, b, c); }
INLINE reals maximum(reals a, reals b) { return _mm256_max_ps(a, b); }
INLINE reals minimum(reals a, reals b) { return _mm256_min_ps(a, b); }
INLINE integers maximum_integers(integers a, integers b) { return (integers)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE __m256i first_lanes(int count) { return (__m256i)((integers){0, 1, 2, 3, 4, 5, 6, 7} < count); }
INLINE reals load_first(const float *source, int count) { return _mm256_maskload_ps(source, first_lanes(count)); }
INLINE void store_first(float *target, reals values, int count) {
    _mm256_maskstore_ps(target, first_lanes(count), values);
}

/* All the low halves, then all the high ones. */
INLINE __m256i sort_halves(words halves) {
    __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    return _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)halves, _mm256_set_m128i(order, order)), 0xd8);
}

INLINE reals low_half(words halves) { return _mm256_cvtph_ps(_mm256_castsi256_si128(sort_halves(halves))); }
INLINE reals high_half(words halves) { return _mm256_cvtph_ps(_mm256_extracti128_si256(sort_halves(halves), 1)); }
INLINE reals load_halves(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }

INLINE void store_halves(uint16_t *target, reals values) {
    _mm_storeu_si128((void *)target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_bytes(int8_t *target, integers values) {
    __m128i pairs =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((void *)target, _mm_packs_epi16(pairs, pairs));
}

INLINE words load_bytes(const void *source) { return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)); }
INLINE integers load_signed_bytes(const void *source) {
    return (integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source));
}

INLINE integers load_shorts(const int16_t *source) {
    return (integers)_mm256_cvtepi16_epi32(_mm_loadu_si128((const void *)source));
}

INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (words)_mm256_shuffle_epi8(entries, (__m256i)indices);
}

INLINE words repeat_byte(words bytes, int index) {
    words order = ((words){0, 4, 8, 12, 0, 4, 8, 12} + index) * 0x01010101;
    return (words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)order);
}

INLINE words look_up_word(const uint32_t *table, const void *indices) { return (words)look_up_eight(table, indices); }

INLINE void load_transposed(const char *source, size_t row_stride, words result[4]) {
    __m256i rows[4];
    UNROLLED
    for (int row = 0; row < 4; row++)
        rows[row] = _mm256_set_m128i(_mm_loadu_si128((const void *)(source + (row + 4) * row_stride)),
                                     _mm_loadu_si128((const void *)(source + row * row_stride)));
    __m256i low_01 = _mm256_unpacklo_epi32(rows[0], rows[1]), high_01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    __m256i low_23 = _mm256_unpacklo_epi32(rows[2], rows[3]), high_23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    result[0] = (words)_mm256_unpacklo_epi64(low_01, low_23);
    result[1] = (words)_mm256_unpackhi_epi64(low_01, low_23);
    result[2] = (words)_mm256_unpacklo_epi64(high_01, high_23);
    result[3] = (words)_mm256_unpackhi_epi64(high_01, high_23);
}

INLINE words pair_of_bytes(words bytes, int first, int second) {
    words order = (words){0, 4, 8, 12, 0, 4, 8, 12} * 0x01000100 + (first << 8 | second << 24);
    return (words)_mm256_srai_epi16(_mm256_shuffle_epi8((__m256i)bytes, (__m256i)order), 8);
}

INLINE integers pair_dot(integers total, words a, words b) {
    return total + (integers)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
