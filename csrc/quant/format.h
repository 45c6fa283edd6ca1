/* The table of types.
 *
 * Every quantized weight format is blocks of small unsigned codes, in groups that share a scale:
 *
 *     value = factor * scale[group] * code + offset * minimum[group]
 *
 * `factor` and `offset` are floats, and `scale` and `minimum` signed bytes. A large block, of 256 values, has one
 * factor and one offset. In smaller blocks each group has its own, and scales and minimums are 1. Most formats are
 * symmetric: their minimums are their scales, and their offset makes one code stand for zero. unpack.h extracts these
 * five things. */
#pragma once

#include "base/common.h"
#include "pyllm.h"

struct format {
    const char *name;
    int block_size, block_bytes;
    int code_bits, group_size; /* 0 for floats */
    int zero;                  /* the code for it, or 0 if the format stores its offsets */

    /* A block is 32-bit words and at most one lone number, which comes first or last: a 16-bit float, or a byte. */
    int words_offset, word_count, lone_bytes;
};

enum { LARGEST_BLOCK = 256 };

/* Calls X(type) for each quantized weight format. */
// clang-format off
#define QUANTIZED_TYPES(X)                                                                                         \
    X(PYLLM_Q4_0) X(PYLLM_Q4_1) X(PYLLM_Q5_0) X(PYLLM_Q5_1) X(PYLLM_Q8_0) X(PYLLM_IQ4_NL) X(PYLLM_MXFP4)           \
    X(PYLLM_NVFP4) X(PYLLM_Q1_0) X(PYLLM_Q2_0)                                                                     \
    X(PYLLM_Q2_K) X(PYLLM_Q3_K) X(PYLLM_Q4_K) X(PYLLM_Q5_K) X(PYLLM_Q6_K) X(PYLLM_IQ4_XS)                          \
    X(PYLLM_IQ1_S) X(PYLLM_IQ1_M) X(PYLLM_IQ2_XXS) X(PYLLM_IQ2_XS) X(PYLLM_IQ2_S) X(PYLLM_IQ3_XXS) X(PYLLM_IQ3_S)  \
    X(PYLLM_TQ1_0) X(PYLLM_TQ2_0)
// clang-format on

/* Activations in 8 bits: value = factor * code. The sums multiply the weights' offsets.
 *
 * The factor is chosen so that no value is beyond 127, nor the sum of values 2i and 2i + 1. Two products with unsigned
 * codes then take one bit less, so 16-bit sums hold twice as many: without VNNI, up to a quarter fewer instructions. */
struct activation_32 {
    float factor;
    float sum; /* of the rounded values */
    int8_t codes[32];
};

struct activation_256 {
    int8_t codes[256];
    int16_t sums_of_16[16], sums_of_32[8]; /* of the codes */
    float factor;
    char padding[12]; /* to whole cache lines */
};

/* Below this, a block of activations counts as zeros: the inverse of its factor would overflow. */
#define SMALLEST_ACTIVATION 1e-30f

/* A function, so that it folds away in kernels. The name is NULL for a type that we do not have. */
INLINE struct format format_of(pyllm_type type) {
    switch (type) {
    case PYLLM_F32: return (struct format){.name = "F32", .block_size = 1, .block_bytes = 4};
    case PYLLM_I32: return (struct format){.name = "I32", .block_size = 1, .block_bytes = 4};
    case PYLLM_F16: return (struct format){.name = "F16", .block_size = 1, .block_bytes = 2};
    case PYLLM_BF16: return (struct format){.name = "BF16", .block_size = 1, .block_bytes = 2};
    case PYLLM_Q4_0: return (struct format){"Q4_0", 32, 18, 4, 32, 8, 2, 4, 2};
    case PYLLM_Q4_1: return (struct format){"Q4_1", 32, 20, 4, 32, 0, 0, 5, 0};
    case PYLLM_Q5_0: return (struct format){"Q5_0", 32, 22, 5, 32, 16, 2, 5, 2};
    case PYLLM_Q5_1: return (struct format){"Q5_1", 32, 24, 5, 32, 0, 0, 6, 0};
    case PYLLM_Q8_0: return (struct format){"Q8_0", 32, 34, 8, 32, 128, 2, 8, 2};
    case PYLLM_IQ4_NL: return (struct format){"IQ4_NL", 32, 18, 8, 32, 128, 2, 4, 2};
    case PYLLM_MXFP4: return (struct format){"MXFP4", 32, 17, 5, 32, 12, 1, 4, 1};
    case PYLLM_NVFP4: return (struct format){"NVFP4", 64, 36, 5, 16, 12, 0, 9, 0};
    case PYLLM_Q1_0: return (struct format){"Q1_0", 128, 18, 2, 128, 1, 2, 4, 2};
    case PYLLM_Q2_0: return (struct format){"Q2_0", 64, 18, 2, 64, 1, 2, 4, 2};
    case PYLLM_Q2_K: return (struct format){"Q2_K", 256, 84, 2, 16, 0, 0, 21, 0};
    case PYLLM_Q3_K: return (struct format){"Q3_K", 256, 110, 3, 16, 4, 0, 27, 2};
    case PYLLM_Q4_K: return (struct format){"Q4_K", 256, 144, 4, 32, 0, 0, 36, 0};
    case PYLLM_Q5_K: return (struct format){"Q5_K", 256, 176, 5, 32, 0, 0, 44, 0};
    case PYLLM_Q6_K: return (struct format){"Q6_K", 256, 210, 6, 16, 32, 0, 52, 2};
    case PYLLM_IQ4_XS: return (struct format){"IQ4_XS", 256, 136, 8, 32, 128, 0, 34, 0};
    case PYLLM_IQ1_S: return (struct format){"IQ1_S", 256, 50, 5, 32, 9, 2, 12, 2};
    case PYLLM_IQ1_M: return (struct format){"IQ1_M", 256, 56, 5, 16, 9, 0, 14, 0};
    case PYLLM_IQ2_XXS: return (struct format){"IQ2_XXS", 256, 66, 7, 32, 43, 2, 16, 2};
    case PYLLM_IQ2_XS: return (struct format){"IQ2_XS", 256, 74, 7, 16, 43, 2, 18, 2};
    case PYLLM_IQ2_S: return (struct format){"IQ2_S", 256, 82, 7, 16, 43, 2, 20, 2};
    case PYLLM_IQ3_XXS: return (struct format){"IQ3_XXS", 256, 98, 6, 32, 31, 2, 24, 2};
    case PYLLM_IQ3_S: return (struct format){"IQ3_S", 256, 110, 5, 32, 15, 2, 27, 2};
    case PYLLM_TQ1_0: return (struct format){"TQ1_0", 256, 54, 2, 32, 1, 0, 13, 2};
    case PYLLM_TQ2_0: return (struct format){"TQ2_0", 256, 66, 2, 32, 1, 0, 16, 2};
    case PYLLM_A8_32:
        return (struct format){.name = "A8_32", .block_size = 32, .block_bytes = sizeof(struct activation_32)};
    case PYLLM_A8_256:
        return (struct format){.name = "A8_256", .block_size = 256, .block_bytes = sizeof(struct activation_256)};
    }
    return (struct format){.name = NULL};
}

INLINE bool is_quantized(pyllm_type type) { return format_of(type).code_bits > 0; }
INLINE bool is_float(pyllm_type type) { return type == PYLLM_F32 || type == PYLLM_F16 || type == PYLLM_BF16; }
INLINE bool is_weight_type(pyllm_type type) { return is_float(type) || is_quantized(type); }
INLINE bool has_large_blocks(pyllm_type type) { return format_of(type).block_size == LARGEST_BLOCK; }
INLINE bool has_codebook(pyllm_type type) {
    return type == PYLLM_IQ1_S || type == PYLLM_IQ1_M || type == PYLLM_IQ2_XXS || type == PYLLM_IQ2_XS ||
           type == PYLLM_IQ2_S || type == PYLLM_IQ3_XXS || type == PYLLM_IQ3_S;
}
INLINE int block_groups(pyllm_type type) { return format_of(type).block_size / format_of(type).group_size; }
INLINE int lone_offset(struct format format) { return format.words_offset ? 0 : 4 * format.word_count; }

/* What a matrix of this type is multiplied with. */
INLINE pyllm_type activation_type(pyllm_type type) {
    if (!is_quantized(type))
        return PYLLM_F32;
    return has_large_blocks(type) ? PYLLM_A8_256 : PYLLM_A8_32;
}
