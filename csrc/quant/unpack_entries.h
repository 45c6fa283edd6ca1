/* The formats whose values come from a codebook, eight (an octet) or four at a time. Part of unpack.h. Their words are:
 *
 *     IQ1_S      0-7: indices    8-11: for each group, three more bits of four indices, a scale and a sign
 *     IQ1_M      0-7: indices    8-11: three more bits of each, and a sign    12-13: scales, and the factor in pieces
 *     IQ2_XXS    for each group, a word of indices, and one of signs and a scale
 *     IQ2_XS     0-15: indices of nine bits, each with its signs    16-17: scales
 *     IQ2_S      0-7: indices    8-15: signs    16-17: two more bits of each index    18-19: scales
 *     IQ3_XXS    0-15: indices    16-23: for each group, signs and a scale
 *     IQ3_S      0-15: indices    16-17: one more bit of each    18-25: signs    26: scales
 *
 * An octet is put together in one word, as a nibble for each value, so that it costs one look-up of a word. */
#pragma once

#include "quant/codebooks.h"

/* Moves each bit of one byte to the top of its value's nibble: by keeping it alone there, and adding what makes it
 * carry. */
INLINE words eight_signs(words bytes, int index) {
    return ((repeat_byte(bytes, index) & 0x88442211u) + 0x00446677u) & 0x88888888u;
}

/* The same for seven bits from `position` on. The eighth makes the number of minus signs even. */
INLINE words even_signs(words fields, int position) {
    words seven = eight_signs(fields >> position, 0) & 0x08888888u;
    return seven | (seven * 0x11111111u & 0x80000000u);
}

INLINE words same_signs(words sign) { return (0 - sign) & 0x88888888u; }

/* Index `place` of the four whose low bytes are in word `home`. Their other bits are `position` bits into word `high`.
 */
INLINE words wide_index(block_view block, int home, int place, int high, int position, int bits) {
    words low_bits = block_word(block, home), high_bits = block_word(block, high + position / 32) >> position % 32;
    int from = bits * place;
    return (low_bits >> 8 * place & 0xff) |
           ((from > 8 ? high_bits >> (from - 8) : high_bits << (8 - from)) & ((1u << bits) - 1) << 8);
}

INLINE int octet_entries(pyllm_type type) { return type == PYLLM_IQ3_XXS || type == PYLLM_IQ3_S ? 2 : 1; }

/* The index of entry `place` of a run of 32 values. */
INLINE words entry_index(pyllm_type type, block_view block, int run, int place) {
    switch (type) {
    case PYLLM_IQ1_S: return wide_index(block, run, place, 8, 16 * run, 3);
    case PYLLM_IQ1_M:
        return bits_at(block, run, 8 * place, 8) | (bits_at(block, 8, 16 * run, 16) >> 4 * place & 7) << 8;
    case PYLLM_IQ2_XXS: return bits_at(block, 2 * run, 8 * place, 8);
    case PYLLM_IQ2_XS: return bits_at(block, 2 * run, 16 * place, 9);
    case PYLLM_IQ2_S: return wide_index(block, run, place, 16, 8 * run, 2);
    case PYLLM_IQ3_XXS: return bits_at(block, 2 * run, 8 * place, 8);
    default: return wide_index(block, 2 * run + place / 4, place % 4, 16, 8 * run + place / 4 * 4, 1);
    }
}

INLINE words octet_signs(pyllm_type type, block_view block, int run, int place) {
    switch (type) {
    case PYLLM_IQ1_S: return same_signs(bits_at(block, 8, 16 * run + 15, 1));
    case PYLLM_IQ1_M: return same_signs(bits_at(block, 8, 16 * run, 16) >> (4 * place + 3) & 1);
    case PYLLM_IQ2_XXS: return even_signs(block_word(block, 2 * run + 1), 7 * place);
    case PYLLM_IQ2_XS: return even_signs(block_word(block, 2 * run + place / 2), place % 2 * 16 + 9);
    case PYLLM_IQ2_S: return eight_signs(block_word(block, 8 + run), place);
    case PYLLM_IQ3_XXS: return even_signs(block_word(block, 16 + run), 7 * place);
    default: return eight_signs(block_word(block, 18 + run), place);
    }
}

/* `indices` are the octet's one or two. */
INLINE words octet_magnitudes(pyllm_type type, const words *indices) {
    switch (type) {
    case PYLLM_IQ2_XXS: return look_up_word(IQ2_XXS_ENTRIES, indices);
    case PYLLM_IQ2_XS: return look_up_word(IQ2_XS_ENTRIES, indices);
    case PYLLM_IQ2_S: return look_up_word(IQ2_S_ENTRIES, indices);
    case PYLLM_IQ3_XXS: return look_up_word(IQ3_XXS_ENTRIES, indices) | look_up_word(IQ3_XXS_ENTRIES, indices + 1) << 4;
    case PYLLM_IQ3_S: return look_up_word(IQ3_S_ENTRIES, indices) | look_up_word(IQ3_S_ENTRIES, indices + 1) << 4;
    default: return look_up_word(IQ1_ENTRIES, indices);
    }
}

/* The first or the second quad of an octet. */
INLINE words octet_codes(pyllm_type type, words octet, int half) {
    words nibbles = move_bits(octet, 4 * half, 0, 4);
    switch (type) {
    case PYLLM_IQ1_S:
    case PYLLM_IQ1_M: return look_up_bytes(IQ1_CODES, nibbles);
    case PYLLM_IQ3_XXS: return look_up_bytes(IQ3_XXS_CODES, nibbles);
    case PYLLM_IQ3_S: return look_up_bytes(IQ3_S_CODES, nibbles);
    default: return look_up_bytes(IQ2_CODES, nibbles);
    }
}

INLINE words entry_codes(pyllm_type type, block_view block, int quad) {
    int run = quad / 8, place = quad / 2 % 4, count = octet_entries(type);
    words indices[] = {entry_index(type, block, run, place * count),
                       entry_index(type, block, run, place * count + count - 1)};
    return octet_codes(type, octet_magnitudes(type, indices) | octet_signs(type, block, run, place), quad % 2);
}

/* Scales are odd, and stored without their last bit. */
INLINE words entry_scales(pyllm_type type, block_view block, int index) {
    words stored;
    switch (type) {
    case PYLLM_IQ1_S: stored = four_fields(block, 8, 64 * index + 12, 16, 3); break;
    case PYLLM_IQ1_M: stored = four_fields(block, 12, 16 * index, 3, 3); break;
    case PYLLM_IQ2_XXS: stored = four_fields(block, 8 * index + 1, 28, 64, 4); break;
    case PYLLM_IQ2_XS: stored = four_fields(block, 16, 16 * index, 4, 4); break;
    case PYLLM_IQ2_S: stored = four_fields(block, 18, 16 * index, 4, 4); break;
    case PYLLM_IQ3_XXS: stored = four_fields(block, 16 + 4 * index, 28, 32, 4); break;
    default: stored = four_fields(block, 26, 16 * index, 4, 4);
    }
    return stored << 1 | EACH_BYTE(1);
}

INLINE reals entry_factor(pyllm_type type, block_view block) {
    switch (type) {
    case PYLLM_IQ1_M:
        return low_half(bits_at(block, 12, 12, 4) | bits_at(block, 12, 28, 4) << 4 | bits_at(block, 12, 44, 4) << 8 |
                        bits_at(block, 12, 60, 4) << 12) *
               0.125f;
    case PYLLM_IQ3_XXS: return block_half(block) * 0.5f;
    case PYLLM_IQ3_S: return block_half(block);
    default: return block_half(block) * 0.125f;
    }
}
