#include "quant/pack.h"

#include "quant/half.h"

/* Sets `count` bits, `position` bits after the start of word `home`, to the low ones of `value`. */
INLINE void put_bits(uint32_t *words, int home, int position, int count, uint32_t value) {
    words[home + position / 32] |= (value & ((1u << count) - 1)) << position % 32;
}

/* Stores `bits` bits of `count` codes, from bit `from` on, so that codes `distance` apart share a byte. */
INLINE void put_codes(uint32_t *words, const uint8_t *codes, int count, int distance, int from, int bits) {
    uint8_t *bytes = (uint8_t *)words;
    for (int run = 0, runs = 8 / bits; run < count / distance; run++)
        for (int i = 0; i < distance; i++)
            bytes[run / runs * distance + i] |= (codes[run * distance + i] >> from & ((1 << bits) - 1))
                                                << run % runs * bits;
}

static void put_six_bit_numbers(uint32_t *words, int home, int nibble, const int32_t *numbers) {
    for (int i = 0; i < 4; i++) {
        put_bits(words, home, 8 * i, 8, numbers[i] | numbers[4 + i] >> 4 << 6);
        put_bits(words, 3, 8 * i + 4 * nibble, 4, numbers[4 + i]);
    }
}

static void put_scale(pyllm_type type, uint32_t *words, int group, const struct block_fields *fields) {
    int scale = fields->scales[group];
    switch (type) {
    case PYLLM_Q2_K: put_bits(words, 0, 8 * group, 8, scale | fields->minimums[group] << 4); break;
    case PYLLM_Q3_K:
        put_bits(words, 24, group % 8 * 8 + group / 8 * 4, 4, scale + 32);
        put_bits(words, 26, group % 4 * 8 + group / 4 * 2, 2, (scale + 32) >> 4);
        break;
    case PYLLM_Q6_K: put_bits(words, 48, 8 * group, 8, scale); break;
    case PYLLM_IQ4_XS:
        put_bits(words, 1, 4 * group, 4, scale + 32);
        put_bits(words, 0, 16 + 2 * group, 2, (scale + 32) >> 4);
        break;
    case PYLLM_IQ2_S: put_bits(words, 18, 4 * group, 4, scale / 2); break;
    case PYLLM_IQ3_S: put_bits(words, 26, 4 * group, 4, scale / 2); break;
    default: break;
    }
}

/* `count` indices have their low bytes first, and `high_bits` more bits from word 16 on. */
static void put_entries(uint32_t *words, const struct block_fields *fields, int count, int high_bits, int signs) {
    for (int i = 0; i < count; i++) {
        put_bits(words, 0, 8 * i, 8, fields->entries[i]);
        put_bits(words, 16, high_bits * i, high_bits, fields->entries[i] >> 8);
    }
    put_codes(words + signs, fields->codes, LARGEST_BLOCK, 1, 0, 1);
}

static void put_values(pyllm_type type, uint32_t *words, const struct block_fields *fields) {
    const uint8_t *codes = fields->codes;
    int count = format_of(type).word_count;
    switch (type) {
    case PYLLM_Q8_0:
        for (int i = 0; i < 32; i++)
            put_bits(words, 0, 8 * i, 8, codes[i] ^ 0x80);
        break;
    case PYLLM_Q5_0:
    case PYLLM_Q5_1:
        put_codes(words + count - 5, codes, 32, 1, 4, 1);
        put_codes(words + count - 4, codes, 32, 16, 0, 4);
        break;
    case PYLLM_Q2_K: put_codes(words + 4, codes, 256, 32, 0, 2); break;
    case PYLLM_Q3_K:
        put_codes(words, codes, 256, 32, 2, 1);
        put_codes(words + 8, codes, 256, 32, 0, 2);
        break;
    case PYLLM_Q4_K:
    case PYLLM_Q5_K:
        put_six_bit_numbers(words, 1, 0, fields->scales);
        put_six_bit_numbers(words, 2, 1, fields->minimums);
        if (type == PYLLM_Q5_K)
            put_codes(words + 4, codes, 256, 32, 4, 1);
        put_codes(words + count - 32, codes, 256, 32, 0, 4);
        break;
    case PYLLM_Q6_K:
        put_codes(words, codes, 256, 64, 0, 4);
        put_codes(words + 32, codes, 256, 32, 4, 2);
        break;
    case PYLLM_IQ4_XS: put_codes(words + 2, codes, 256, 16, 0, 4); break;
    case PYLLM_IQ2_S: put_entries(words, fields, 32, 2, 8); break;
    case PYLLM_IQ3_S: put_entries(words, fields, 64, 1, 18); break;
    default: put_codes(words + count - 4, codes, 32, 16, 0, 4);
    }
}

void pack_block(pyllm_type type, const struct block_fields *fields, char *block) {
    struct format format = format_of(type);
    uint32_t words[LARGEST_BLOCK / 4];
    memset(words, 0, 4 * format.word_count);
    put_values(type, words, fields);
    for (int group = 0; has_large_blocks(type) && group < block_groups(type); group++)
        put_scale(type, words, group, fields);

    uint16_t factor = half_from_float(fields->factor);
    if (format.lone_bytes)
        memcpy(block + lone_offset(format), &factor, sizeof factor);
    else
        put_bits(words, type == PYLLM_Q2_K ? 20 : 0, 0, 16, factor);
    if (!format.zero)
        put_bits(words, type == PYLLM_Q2_K ? 20 : 0, 16, 16, half_from_float(fields->offset));
    memcpy(block + format.words_offset, words, 4 * format.word_count);
}
