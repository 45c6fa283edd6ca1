/* The one definition of each quantized format, in the terms of format.h.
 *
 * It works on 32-bit words that hold four bytes each, so the same code serves a scalar decoder, and vector kernels
 * that have a different row in every lane. Before including this file, define:
 *
 *     words, reals                    uint32_t and float, or vectors of them
 *     block_view                      where a block is
 *     block_word(view, index)         one of the block's words
 *     block_half(view)                its lone 16-bit float, as reals
 *     block_byte(view)                its lone byte, as words
 *     as_reals(w)                     the same bits
 *     low_half(w), high_half(w)       the 16-bit floats in a word, as reals
 *     look_up_bytes(table, w)         each byte, which is below 16, replaced with that entry of the table */
#pragma once

#include "quant/format.h"

#define EACH_BYTE(value) (0x01010101u * (value))

#include "quant/unpack_k.h"
#include "quant/unpack_plain.h"

/* Codes 4 * quad to 4 * quad + 3. */
INLINE words unpack_codes(pyllm_type type, block_view block, int quad) {
    return format_of(type).block_size == 32 ? plain_codes(type, block, quad) : k_codes(type, block, quad);
}

/* The scales and the minimums of groups 4 * index to 4 * index + 3, in blocks of several groups. */
INLINE words unpack_scales(pyllm_type type, block_view block, int index) { return k_scales(type, block, index); }
INLINE words unpack_minimums(pyllm_type type, block_view block, int index) { return k_minimums(type, block, index); }

INLINE reals unpack_factor(pyllm_type type, block_view block) {
    if (type == PYLLM_MXFP4)
        return mxfp4_factor(block);
    return format_of(type).lone_bytes ? block_half(block) : low_half(block_word(block, 0));
}

INLINE reals unpack_offset(pyllm_type type, block_view block) {
    struct format format = format_of(type);
    if (type == PYLLM_MXFP4)
        return mxfp4_factor(block) * -(float)MXFP4_ZERO;
    if (format.lone_bytes) /* a symmetric format: the middle code is zero */
        return block_half(block) * -(float)(1 << (format.code_bits - 1));
    reals stored = high_half(block_word(block, 0));
    return format.block_size == 32 ? stored : -stored;
}
