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
 *     repeat_byte(w, index)           one of its bytes, four times
 *     look_up_bytes(table, w)         each byte, which is below 16, replaced with that entry of the table
 *     look_up_word(table, &w)         that entry of a table of words */
#pragma once

#include "quant/format.h"
#include "quant/levels.h"

#define EACH_BYTE(value) (0x01010101u * (value))

/* Moves a field within every byte, from bit `from` to bit `to`. */
INLINE words move_bits(words word, int from, int to, int count) {
    return (from > to ? word >> (from - to) : word << (to - from)) & EACH_BYTE(((1u << count) - 1) << to);
}

/* `count` bits of a block, which lie within one word, `position` bits after the start of word `home`. */
INLINE words bits_at(block_view block, int home, int position, int count) {
    return block_word(block, home + position / 32) >> position % 32 & ((1u << count) - 1);
}

/* Four such fields, `stride` bits apart, as the bytes of a word. */
INLINE words four_fields(block_view block, int home, int position, int stride, int count) {
    return bits_at(block, home, position, count) | bits_at(block, home, position + stride, count) << 8 |
           bits_at(block, home, position + 2 * stride, count) << 16 |
           bits_at(block, home, position + 3 * stride, count) << 24;
}

/* Bytes below 128, as signed bytes from which `zero` was taken. */
INLINE words signed_bytes(words bytes, int zero) { return (bytes + EACH_BYTE(128 - zero)) ^ EACH_BYTE(128); }

#include "quant/unpack_entries.h"
#include "quant/unpack_large.h"
#include "quant/unpack_small.h"

/* Codes 4 * quad to 4 * quad + 3. */
INLINE words unpack_codes(pyllm_type type, block_view block, int quad) {
    if (has_codebook(type))
        return entry_codes(type, block, quad);
    return has_large_blocks(type) ? large_codes(type, block, quad) : small_codes(type, block, quad);
}

/* The scales of groups 4 * index to 4 * index + 3 of a large block. */
INLINE words unpack_scales(pyllm_type type, block_view block, int index) {
    return has_codebook(type) ? entry_scales(type, block, index) : large_scales(type, block, index);
}

INLINE words unpack_minimums(pyllm_type type, block_view block, int index) {
    return format_of(type).zero ? unpack_scales(type, block, index) : large_minimums(type, block, index);
}

/* The word that holds the factor, and any stored offset, of a format with no lone number. */
INLINE words factor_word(pyllm_type type, block_view block) { return block_word(block, type == PYLLM_Q2_K ? 20 : 0); }

/* `group` counts in small blocks only. */
INLINE reals unpack_factor(pyllm_type type, block_view block, int group) {
    if (has_codebook(type))
        return entry_factor(type, block);
    if (type == PYLLM_MXFP4)
        return mxfp4_factor(block);
    if (type == PYLLM_NVFP4)
        return nvfp4_factor(block, group);
    return format_of(type).lone_bytes ? block_half(block) : low_half(factor_word(type, block));
}

INLINE reals unpack_offset(pyllm_type type, block_view block, int group) {
    if (format_of(type).zero)
        return unpack_factor(type, block, group) * -(float)format_of(type).zero;
    reals stored = high_half(factor_word(type, block));
    return has_large_blocks(type) ? -stored : stored;
}
