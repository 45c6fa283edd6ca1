/* The primitives of portable.h for AVX2 with 256-bit VNNI. */
#pragma once

#include "cpu/isa/x86_256.h"

#ifdef INTRINSICS_HEADER /* tests run this file on processors that lack the instructions */
#include INTRINSICS_HEADER
#endif

INLINE words dot_continue(words partial, words codes, const char *run, int quad) {
    return (words)_mm256_dpbusd_avx_epi32((__m256i)partial, (__m256i)codes, (__m256i)splat_word(run + 4 * quad));
}

#include "cpu/isa/wide_sums.h"
