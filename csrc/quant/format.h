/* The table of types.
 *
 * Every quantized weight format is blocks of small unsigned codes, in groups that share a scale:
 *
 *     value = factor * scale[group] * code + offset * minimum[group]
 *
 * `factor` and `offset` are floats, one pair to a block. `scale` and `minimum` are signed bytes, and are 1 where a
 * block is a single group. unpack.h extracts these five things. */
#pragma once

#include "base/common.h"
#include "pyllm.h"

struct format {
    const char *name;
    int block_size, block_bytes;
    int code_bits, group_size; /* 0 for floats */

    /* A block is 32-bit words and at most one lone number, which comes first or last: a 16-bit float, or a byte. */
    int words_offset, word_count, lone_bytes;
};

enum { LARGEST_BLOCK = 256 };

/* Calls X(type) for each quantized weight format. */
#define QUANTIZED_TYPES(X) \
    X(PYLLM_Q4_0)          \
    X(PYLLM_Q4_1) X(PYLLM_Q5_0) X(PYLLM_Q5_1) X(PYLLM_Q8_0) X(PYLLM_Q4_K) X(PYLLM_Q5_K) X(PYLLM_Q6_K) X(PYLLM_MXFP4)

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
    case PYLLM_Q4_0: return (struct format){"Q4_0", 32, 18, 4, 32, 2, 4, 2};
    case PYLLM_Q4_1: return (struct format){"Q4_1", 32, 20, 4, 32, 0, 5, 0};
    case PYLLM_Q5_0: return (struct format){"Q5_0", 32, 22, 5, 32, 2, 5, 2};
    case PYLLM_Q5_1: return (struct format){"Q5_1", 32, 24, 5, 32, 0, 6, 0};
    case PYLLM_Q8_0: return (struct format){"Q8_0", 32, 34, 8, 32, 2, 8, 2};
    case PYLLM_Q4_K: return (struct format){"Q4_K", 256, 144, 4, 32, 0, 36, 0};
    case PYLLM_Q5_K: return (struct format){"Q5_K", 256, 176, 5, 32, 0, 44, 0};
    case PYLLM_Q6_K: return (struct format){"Q6_K", 256, 210, 6, 16, 0, 52, 2};
    case PYLLM_MXFP4: return (struct format){"MXFP4", 32, 17, 5, 32, 1, 4, 1};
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
INLINE int lone_offset(struct format format) { return format.words_offset ? 0 : 4 * format.word_count; }

/* What a matrix of this type is multiplied with. */
INLINE pyllm_type activation_type(pyllm_type type) {
    if (!is_quantized(type))
        return PYLLM_F32;
    return format_of(type).block_size == 32 ? PYLLM_A8_32 : PYLLM_A8_256;
}
