#include "quant/codec.h"
#include "quant/half.h"

typedef uint32_t words;
typedef float reals;
typedef struct {
    const char *words, *lone;
} block_view;

INLINE uint16_t read_16_bits(const char *bytes) {
    uint16_t bits;
    memcpy(&bits, bytes, sizeof bits);
    return bits;
}

INLINE words block_word(block_view block, int index) {
    words word;
    memcpy(&word, block.words + 4 * index, sizeof word);
    return word;
}

INLINE reals block_half(block_view block) { return half_to_float(read_16_bits(block.lone)); }
INLINE words block_byte(block_view block) { return (uint8_t)*block.lone; }
INLINE reals as_reals(words bits) { return float_from_bits(bits); }
INLINE reals low_half(words word) { return half_to_float(word & 0xffff); }
INLINE reals high_half(words word) { return half_to_float(word >> 16); }

INLINE words look_up_bytes(const uint8_t table[16], words indices) {
    words result = 0;
    for (int shift = 0; shift < 32; shift += 8)
        result |= (words)table[indices >> shift & 0xf] << shift;
    return result;
}

INLINE words repeat_byte(words bytes, int index) { return (bytes >> 8 * index & 0xff) * 0x01010101; }
INLINE words look_up_word(const uint32_t *table, const words *index) { return table[*index]; }

#include "quant/unpack.h"

INLINE void decode_block(pyllm_type type, const char *bytes, float *values) {
    struct format format = format_of(type);
    block_view block = {bytes + format.words_offset, bytes + lone_offset(format)};
    int groups = block_groups(type), quads = format.group_size / 4;
    for (int group = 0; group < groups; group++) {
        float factor = unpack_factor(type, block, group), offset = unpack_offset(type, block, group);
        if (has_large_blocks(type)) {
            factor *= (int8_t)(unpack_scales(type, block, group / 4) >> group % 4 * 8);
            offset *= (int8_t)(unpack_minimums(type, block, group / 4) >> group % 4 * 8);
        }
        for (int quad = group * quads; quad < (group + 1) * quads; quad++) {
            words codes = unpack_codes(type, block, quad);
            for (int byte = 0; byte < 4; byte++)
                values[4 * quad + byte] = factor * (float)(codes >> 8 * byte & 0xff) + offset;
        }
    }
}

INLINE void decode_blocks(pyllm_type type, const char *row, float *values, int64_t count) {
    struct format format = format_of(type);
    for (int64_t block = 0; block < count / format.block_size; block++)
        decode_block(type, row + block * format.block_bytes, values + block * format.block_size);
}

void decode_row(pyllm_type type, const void *row, float *values, int64_t count) {
    const char *bytes = row;
    const struct activation_32 *small = row;
    const struct activation_256 *large = row;
    switch (type) {
    case PYLLM_F32:
    case PYLLM_I32: memcpy(values, row, count * sizeof *values); break;
    case PYLLM_F16:
        for (int64_t i = 0; i < count; i++)
            values[i] = half_to_float(read_16_bits(bytes + 2 * i));
        break;
    case PYLLM_BF16:
        for (int64_t i = 0; i < count; i++)
            values[i] = bfloat_to_float(read_16_bits(bytes + 2 * i));
        break;
    case PYLLM_A8_32:
        for (int64_t i = 0; i < count; i++)
            values[i] = small[i / 32].factor * small[i / 32].codes[i % 32];
        break;
    case PYLLM_A8_256:
        for (int64_t i = 0; i < count; i++)
            values[i] = large[i / 256].factor * large[i / 256].codes[i % 256];
        break;
#define DECODE(TYPE) \
    case TYPE: decode_blocks(TYPE, bytes, values, count); break;
        QUANTIZED_TYPES(DECODE)
    }
}
