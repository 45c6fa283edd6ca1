/* Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and MXFP4: blocks of 32 with one scale. Part of unpack.h.
 *
 * The words are the factor and the offset (in the _1 formats), the 32 fifth bits (in Q5), and then the codes. Byte i of
 * those holds the low four bits of codes i and i + 16, or in Q8_0 the signed code i. */
#pragma once

/* MXFP4's four bits are a float of the OCP Microscaling formats. Its codes are twice their values, plus this. */
enum { MXFP4_ZERO = 12 };
TABLE uint8_t MXFP4_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* 2^(byte - 128), as a product because no one float's exponent has that range. */
INLINE reals mxfp4_factor(block_view block) {
    words exponent = block_byte(block), half = exponent >> 1;
    return as_reals((half + 63) << 23) * as_reals((exponent - half + 63) << 23);
}

INLINE words plain_codes(pyllm_type type, block_view block, int quad) {
    struct format format = format_of(type);
    if (type == PYLLM_Q8_0)
        return block_word(block, quad) ^ EACH_BYTE(0x80);

    int nibbles = format.word_count - 4;
    words codes = block_word(block, nibbles + quad % 4) >> (quad / 4 * 4) & EACH_BYTE(0x0f);
    if (type == PYLLM_MXFP4)
        return look_up_bytes(MXFP4_CODES, codes);
    if (format.code_bits == 4)
        return codes;

    /* The product moves bit i of the four to bit 4 of byte i. */
    words fifth_bits = block_word(block, nibbles - 1) >> (4 * quad) & 0xf;
    return codes | (fifth_bits * 0x02040810u & EACH_BYTE(0x10));
}
