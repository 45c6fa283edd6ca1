/* Q4_K, Q5_K and Q6_K: blocks of 256 with a scale for each group. Part of unpack.h.
 *
 *     words of Q4_K    0: factor and offset    1-3: scales and minimums                          4-35: low nibbles
 *     words of Q5_K    0: factor and offset    1-3: scales and minimums    4-11: fifth bits      12-43: low nibbles
 *     words of Q6_K    0-31: low nibbles       32-47: top two bits         48-51: signed scales */
#pragma once

/* Moves a field within every byte, from bit `from` to bit `to`. */
INLINE words move_bits(words word, int from, int to, int count) {
    return (from > to ? word >> (from - to) : word << (to - from)) & EACH_BYTE(((1u << count) - 1) << to);
}

INLINE words k_codes(pyllm_type type, block_view block, int quad) {
    int run = quad / 8, column = quad % 8; /* bit fields are shared between runs of 32 codes */
    if (type == PYLLM_Q6_K) {
        words low = block_word(block, run / 4 * 16 + run % 2 * 8 + column);
        words high = block_word(block, 32 + run / 4 * 8 + column);
        return move_bits(low, run % 4 / 2 * 4, 0, 4) | move_bits(high, run % 4 * 2, 4, 2);
    }
    int nibbles = format_of(type).word_count - 32;
    words codes = move_bits(block_word(block, nibbles + run / 2 * 8 + column), run % 2 * 4, 0, 4);
    return type == PYLLM_Q4_K ? codes : codes | move_bits(block_word(block, 4 + column), run, 4, 1);
}

/* Eight 6-bit numbers: the first four are in word `home`. The others have their top two bits above those, and their
 * low four in one nibble of word 3. */
INLINE words six_bit_numbers(block_view block, int home, int nibble, int index) {
    if (index == 0)
        return move_bits(block_word(block, home), 0, 0, 6);
    return move_bits(block_word(block, 3), 4 * nibble, 0, 4) | move_bits(block_word(block, home), 6, 4, 2);
}

INLINE words k_scales(pyllm_type type, block_view block, int index) {
    return type == PYLLM_Q6_K ? block_word(block, 48 + index) : six_bit_numbers(block, 1, 0, index);
}

INLINE words k_minimums(pyllm_type type, block_view block, int index) {
    return type == PYLLM_Q6_K ? k_scales(type, block, index) : six_bit_numbers(block, 2, 1, index);
}
