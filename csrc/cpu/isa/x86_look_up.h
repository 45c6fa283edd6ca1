/* Eight words from a table, for the x86 primitives. The gather instructions are slower on AMD's processors, and on
 * those of Intel's that have the microcode against Downfall. */
#pragma once

#include <immintrin.h>

INLINE __m128i look_up_four(const uint32_t *table, const uint32_t *indices) {
    __m128i entries = _mm_cvtsi32_si128(table[indices[0]]);
    entries = _mm_insert_epi32(entries, table[indices[1]], 1);
    entries = _mm_insert_epi32(entries, table[indices[2]], 2);
    return _mm_insert_epi32(entries, table[indices[3]], 3);
}

INLINE __m256i look_up_eight(const uint32_t *table, const uint32_t *indices) {
    return _mm256_set_m128i(look_up_four(table, indices + 4), look_up_four(table, indices));
}
