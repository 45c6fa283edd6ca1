/* AVX-VNNI on a processor that has only AVX2. Its one instruction is also in AVX-512, and so in SIMDe. */
#pragma once

#include <simde/x86/avx512/dpbusd.h>

/* Out of line: unrolled into every kernel, SIMDe's loop takes minutes to compile. */
static __attribute__((noinline, unused)) __m256i emulated_dpbusd(__m256i sum, __m256i a, __m256i b) {
    return simde_mm256_dpbusd_epi32(sum, a, b);
}

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
