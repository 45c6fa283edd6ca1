/* The formats with blocks of 256 values and no codebook. Part of unpack.h. Their words are:
 *
 *     Q2_K      0-3: scales and minimums    4-19: codes                 20: factor and offset
 *     Q3_K      0-7: third bits             8-23: low two bits          24-26: scales
 *     Q4_K      0: factor and offset        1-3: scales and minimums    4-35: nibbles
 *     Q5_K      0: factor and offset        1-3: scales and minimums    4-11: fifth bits    12-43: low nibbles
 *     Q6_K      0-31: low nibbles           32-47: top two bits         48-51: signed scales
 *     IQ4_XS    0: factor and the scales' top bits    1: their low nibbles    2-33: nibbles
 *     TQ1_0     0-11: five digits of base 3 in each byte    12: four in each
 *     TQ2_0     0-15: codes */
#pragma once

/* Bit fields are shared between runs of 32 codes: eight words hold `bits` bits of each code of several runs. */
INLINE words run_bits(block_view block, int home, int quad, int bits, int to) {
    int run = quad / 8, runs = 8 / bits;
    return move_bits(block_word(block, home + run / runs * 8 + quad % 8), run % runs * bits, to, bits);
}

/* A byte is a fraction of 256. Multiplying by 3 drops its first digit, which comes out as the carry. */
INLINE words ternary_digits(block_view block, int quad) {
    int word = quad < 40 ? quad % 8 : quad < 60 ? 8 + quad % 4 : 12;
    int digit = quad < 40 ? quad / 8 : quad < 60 ? (quad - 40) / 4 : quad - 60;
    uint32_t power = 0x511b090301 >> 8 * digit & 0xff, alternate = 0x00ff00ff;
    words even = (block_word(block, word) & alternate) * power,
          odd = (block_word(block, word) >> 8 & alternate) * power;
    return ((even & alternate) * 3 >> 8 & alternate) | ((odd & alternate) * 3 & ~alternate);
}

INLINE words large_codes(pyllm_type type, block_view block, int quad) {
    int run = quad / 8, column = quad % 8;
    switch (type) {
    case PYLLM_Q2_K: return run_bits(block, 4, quad, 2, 0);
    case PYLLM_Q3_K: return run_bits(block, 8, quad, 2, 0) | run_bits(block, 0, quad, 1, 2);
    case PYLLM_Q4_K: return run_bits(block, 4, quad, 4, 0);
    case PYLLM_Q5_K: return run_bits(block, 12, quad, 4, 0) | run_bits(block, 4, quad, 1, 4);
    case PYLLM_Q6_K:
        return move_bits(block_word(block, run / 4 * 16 + run % 2 * 8 + column), run % 4 / 2 * 4, 0, 4) |
               run_bits(block, 32, quad, 2, 4);
    case PYLLM_IQ4_XS:
        return look_up_bytes(IQ4_CODES, move_bits(block_word(block, 2 + 4 * run + column % 4), column / 4 * 4, 0, 4));
    case PYLLM_TQ1_0: return ternary_digits(block, quad);
    default: return run_bits(block, 0, quad, 2, 0);
    }
}

/* Eight 6-bit numbers: the first four are in word `home`. The others have their top two bits above those, and their
 * low four in one nibble of word 3. */
INLINE words six_bit_numbers(block_view block, int home, int nibble, int index) {
    if (index == 0)
        return move_bits(block_word(block, home), 0, 0, 6);
    return move_bits(block_word(block, 3), 4 * nibble, 0, 4) | move_bits(block_word(block, home), 6, 4, 2);
}

INLINE words large_scales(pyllm_type type, block_view block, int index) {
    switch (type) {
    case PYLLM_Q2_K: return move_bits(block_word(block, index), 0, 0, 4);
    case PYLLM_Q3_K:
        return signed_bytes(move_bits(block_word(block, 24 + index % 2), index / 2 * 4, 0, 4) |
                                move_bits(block_word(block, 26), 2 * index, 4, 2),
                            32);
    case PYLLM_Q4_K:
    case PYLLM_Q5_K: return six_bit_numbers(block, 1, 0, index);
    case PYLLM_Q6_K: return block_word(block, 48 + index);
    case PYLLM_IQ4_XS:
        return signed_bytes(four_fields(block, 1, 16 * index, 4, 4) | four_fields(block, 0, 16 + 8 * index, 2, 2) << 4,
                            32);
    default: return (block_word(block, 0) & 0) + EACH_BYTE(1);
    }
}

INLINE words large_minimums(pyllm_type type, block_view block, int index) {
    return type == PYLLM_Q2_K ? move_bits(block_word(block, index), 4, 0, 4) : six_bit_numbers(block, 2, 1, index);
}
