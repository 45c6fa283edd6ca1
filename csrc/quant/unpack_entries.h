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

/* Moves each of seven signs to the top of its value's nibble. */
INLINE words seven_signs(words signs) { return signs * 0x01020408u & 0x08888888u; }

/* The eighth is stored, or else makes the number of minus signs even. */
INLINE words eight_signs(words signs) { return seven_signs(signs & 0x7f) | (signs << 24 & 0x80000000u); }
INLINE words even_signs(words signs) { return seven_signs(signs) | (seven_signs(signs) * 0x11111111u & 0x80000000u); }
INLINE words same_signs(words sign) { return (0 - sign) & 0x88888888u; }

INLINE words iq3_s_entry(block_view block, int quad) {
    return look_up_word(IQ3_S_ENTRIES, bits_at(block, 0, 8 * quad, 8) | bits_at(block, 16, quad, 1) << 8);
}

INLINE words octet_nibbles(pyllm_type type, block_view block, int octet) {
    int run = octet / 4, place = octet % 4;
    switch (type) {
    case PYLLM_IQ1_S:
        return look_up_word(IQ1_ENTRIES, bits_at(block, 0, 8 * octet, 8) | bits_at(block, 8, 16 * run + 3 * place, 3)
                                                                               << 8) |
               same_signs(bits_at(block, 8, 16 * run + 15, 1));
    case PYLLM_IQ1_M:
        return look_up_word(IQ1_ENTRIES, bits_at(block, 0, 8 * octet, 8) | bits_at(block, 8, 4 * octet, 3) << 8) |
               same_signs(bits_at(block, 8, 4 * octet + 3, 1));
    case PYLLM_IQ2_XXS:
        return look_up_word(IQ2_XXS_ENTRIES, bits_at(block, 2 * run, 8 * place, 8)) |
               even_signs(bits_at(block, 2 * run + 1, 7 * place, 7));
    case PYLLM_IQ2_XS:
        return look_up_word(IQ2_XS_ENTRIES, bits_at(block, 0, 16 * octet, 9)) |
               even_signs(bits_at(block, 0, 16 * octet + 9, 7));
    case PYLLM_IQ2_S:
        return look_up_word(IQ2_S_ENTRIES, bits_at(block, 0, 8 * octet, 8) | bits_at(block, 16, 2 * octet, 2) << 8) |
               eight_signs(block_word(block, 8 + run) >> 8 * place);
    case PYLLM_IQ3_XXS:
        return look_up_word(IQ3_XXS_ENTRIES, bits_at(block, 0, 16 * octet, 8)) |
               look_up_word(IQ3_XXS_ENTRIES, bits_at(block, 0, 16 * octet + 8, 8)) << 4 |
               even_signs(bits_at(block, 16 + run, 7 * place, 7));
    default:
        return iq3_s_entry(block, 2 * octet) | iq3_s_entry(block, 2 * octet + 1) << 4 |
               eight_signs(block_word(block, 18 + run) >> 8 * place);
    }
}

INLINE words entry_codes(pyllm_type type, block_view block, int quad) {
    words nibbles = move_bits(octet_nibbles(type, block, quad / 2), quad % 2 * 4, 0, 4);
    switch (type) {
    case PYLLM_IQ1_S:
    case PYLLM_IQ1_M: return look_up_bytes(IQ1_CODES, nibbles);
    case PYLLM_IQ3_XXS: return look_up_bytes(IQ3_XXS_CODES, nibbles);
    case PYLLM_IQ3_S: return look_up_bytes(IQ3_S_CODES, nibbles);
    default: return look_up_bytes(IQ2_CODES, nibbles);
    }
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
