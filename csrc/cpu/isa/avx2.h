/* The primitives of portable.h for AVX2 with FMA and F16C. A partial sum is two 16-bit numbers. */
#pragma once

#include "cpu/isa/x86_256.h"

INLINE int dot_capacity(int bits) { return 256 >> bits; }

INLINE words dot_start(words codes, const char *run, int quad) {
    return (words)_mm256_maddubs_epi16((__m256i)codes, (__m256i)splat_word(run + 4 * quad));
}

INLINE words dot_continue(words partial, words codes, const char *run, int quad) {
    return (words)_mm256_add_epi16((__m256i)partial, (__m256i)dot_start(codes, run, quad));
}

INLINE words dot_scale(words bytes, int index) { return pair_of_bytes(bytes, index, index); }
INLINE integers dot_finish(integers total, words partial, words scale) { return pair_dot(total, partial, scale); }

INLINE integers dot_widen(words partial) { return (integers)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1)); }
