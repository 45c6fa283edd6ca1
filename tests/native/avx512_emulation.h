/* AVX-512 on a processor that has only AVX2: SIMDe, and the few conversions and masked moves that it lacks. */
#pragma once

#include <immintrin.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define EMULATED static inline __attribute__((always_inline))

EMULATED simde__m512 emulated_maskz_loadu_ps(unsigned mask, const float *source) {
    simde__m512 result = {0};
    for (int lane = 0; lane < 16; lane++)
        if (mask >> lane & 1)
            result[lane] = source[lane];
    return result;
}

EMULATED void emulated_mask_storeu_ps(float *target, unsigned mask, simde__m512 values) {
    for (int lane = 0; lane < 16; lane++)
        if (mask >> lane & 1)
            target[lane] = values[lane];
}

EMULATED simde__m512 emulated_cvtph_ps(__m256i halves) {
    __m256 parts[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    simde__m512 result;
    memcpy(&result, parts, sizeof result);
    return result;
}

EMULATED __m256i emulated_cvtps_ph(simde__m512 values) {
    __m256 parts[2];
    memcpy(parts, &values, sizeof parts);
    return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT));
}

typedef int32_t emulated_32 __attribute__((vector_size(64)));
typedef int16_t emulated_16 __attribute__((vector_size(32)));
typedef int8_t emulated_8 __attribute__((vector_size(16)));
typedef uint8_t emulated_unsigned_8 __attribute__((vector_size(16)));

/* Out of line: unrolled into every kernel, SIMDe's loop takes minutes to compile. */
static __attribute__((noinline, unused)) simde__m512i emulated_dpbusd(simde__m512i sum, simde__m512i a,
                                                                      simde__m512i b) {
    return simde_mm512_dpbusd_epi32(sum, a, b);
}

static __attribute__((noinline, unused)) simde__m512i emulated_dpwssd(simde__m512i sum, simde__m512i a,
                                                                      simde__m512i b) {
    return simde_mm512_dpwssd_epi32(sum, a, b);
}

#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi16_epi32
#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#define _mm512_maskz_loadu_ps emulated_maskz_loadu_ps
#define _mm512_mask_storeu_ps emulated_mask_storeu_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_maskz_cvtps_ph(all_lanes, values, to_nearest) emulated_cvtps_ph(values)
#define _mm512_cvtepi32_epi16(values) ((__m256i) __builtin_convertvector((emulated_32)(values), emulated_16))
#define _mm512_cvtepi32_epi8(values) ((__m128i) __builtin_convertvector((emulated_32)(values), emulated_8))
#define _mm512_cvtepu8_epi32(bytes) __builtin_convertvector((emulated_unsigned_8)(bytes), emulated_32)
#define _mm512_cvtepi16_epi32(shorts) __builtin_convertvector((emulated_16)(shorts), emulated_32)
#define _mm512_cvtepi8_epi32(bytes) __builtin_convertvector((emulated_8)(bytes), emulated_32)
#define _mm512_dpbusd_epi32 emulated_dpbusd
#define _mm512_dpwssd_epi32 emulated_dpwssd
