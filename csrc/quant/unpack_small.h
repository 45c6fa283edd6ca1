/* The formats with blocks of up to 128 values. Part of unpack.h.
 *
 * In blocks of 32, the words are the factor and the offset (in the _1 formats), the 32 fifth bits (in Q5), and then the
 * codes. Byte i of those holds four bits of codes i and i + 16, or in Q8_0 the signed code i. NVFP4 has a word of four
 * factors, and then two such words for each group. Q1_0 and Q2_0 have their codes in order. */
#pragma once

/* 2^(byte - 128), as a product because no one float's exponent has that range. */
INLINE reals mxfp4_factor(block_view block) {
    words exponent = block_byte(block), half = exponent >> 1;
    return as_reals((half + 63) << 23) * as_reals((exponent - half + 63) << 23);
}

/* Half of an E4M3 float without its sign. Its bits are those of a 16-bit float 256 times smaller. The one that would be
 * NaN counts as zero. */
INLINE reals nvfp4_factor(block_view block, int group) {
    words byte = bits_at(block, 0, 8 * group, 8), is_number = ((byte ^ 0x7f) + 0xff) >> 8;
    return low_half((byte & 0x7f & (0 - is_number)) << 7) * 128.0f;
}

INLINE words small_codes(pyllm_type type, block_view block, int quad) {
    switch (type) {
    case PYLLM_Q8_0: return block_word(block, quad) ^ EACH_BYTE(0x80);
    case PYLLM_Q1_0: return bits_at(block, 0, 4 * quad, 4) * 0x00408102u & EACH_BYTE(2); /* bit i goes to byte i */
    case PYLLM_Q2_0: {
        words pairs = bits_at(block, 0, 8 * quad, 8);
        pairs |= pairs << 12;
        return (pairs | pairs << 6) & EACH_BYTE(3);
    }
    case PYLLM_NVFP4:
        return look_up_bytes(FP4_CODES,
                             move_bits(block_word(block, 1 + quad / 4 * 2 + quad % 2), quad % 4 / 2 * 4, 0, 4));
    default: break;
    }

    int nibbles = format_of(type).word_count - 4;
    words codes = move_bits(block_word(block, nibbles + quad % 4), quad / 4 * 4, 0, 4);
    switch (type) {
    case PYLLM_MXFP4: return look_up_bytes(FP4_CODES, codes);
    case PYLLM_IQ4_NL: return look_up_bytes(IQ4_CODES, codes);
    case PYLLM_Q5_0:
    case PYLLM_Q5_1: return codes | (bits_at(block, nibbles - 1, 4 * quad, 4) * 0x02040810u & EACH_BYTE(0x10));
    default: return codes;
    }
}
