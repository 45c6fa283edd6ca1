// Reads quantized blocks out of segments, with the unpack code that the CPU uses.
#pragma once

#include "cuda/kernels/common.cuh"

using words = uint32_t;
using reals = float;

// One block of a row's segment, which may be in any memory or in registers.
struct block_view {
    const uint32_t *row;
    unsigned piece_stride, first_word; // in words
    uint32_t lone;
};

DEVICE words block_word(block_view block, unsigned index) {
    index += block.first_word;
    return block.row[index / 4 * block.piece_stride + index % 4];
}

DEVICE reals block_half(block_view block) { return from_half(block.lone); }
DEVICE words block_byte(block_view block) { return block.lone; }
DEVICE reals as_reals(words bits) { return __uint_as_float(bits); }
DEVICE reals low_half(words word) { return from_half(word & 0xffff); }
DEVICE reals high_half(words word) { return from_half(word >> 16); }

DEVICE words look_up_bytes(const uint8_t table[16], words indices) {
    auto word = [&](int at) -> words {
        return table[at] | table[at + 1] << 8 | table[at + 2] << 16 | table[at + 3] << 24;
    };
    words nibbles = __byte_perm(indices | indices >> 4, 0, 0x20), within_eight = nibbles & 0x7777;
    words low = __byte_perm(word(0), word(4), within_eight), high = __byte_perm(word(8), word(12), within_eight);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

DEVICE words repeat_byte(words bytes, int index) { return __byte_perm(bytes, 0, 0x1111 * index); }
DEVICE words look_up_word(const uint32_t *table, const words *index) { return table[*index]; }

#pragma push_macro("INLINE")
#undef INLINE
#define INLINE static DEVICE
#include "quant/unpack.h"
#pragma pop_macro("INLINE")

DEVICE uint32_t lone_number(pyllm_type type, const char *segment, int row, int block) {
    const char *lones = segment + STRIP * 4 * segment_words(type);
    int index = row * segment_blocks(type) + block, bytes = format_of(type).lone_bytes;
    return bytes == 2 ? reinterpret_cast<const uint16_t *>(lones)[index] : bytes ? uint8_t(lones[index]) : 0;
}

DEVICE block_view block_in(pyllm_type type, const char *segment, int row, int block) {
    return {reinterpret_cast<const uint32_t *>(segment) + 4 * row, 4 * STRIP,
            unsigned(block * format_of(type).word_count), lone_number(type, segment, row, block)};
}

// In the other formats, the offset only moves the codes' zero, which is done exactly, to the integers.
INLINE bool has_offset(pyllm_type type) { return !format_of(type).zero; }

DEVICE words signed_codes(pyllm_type type, block_view block, int quad) {
    words codes = unpack_codes(type, block, quad);
    return has_offset(type) ? codes : signed_bytes(codes, format_of(type).zero);
}

DEVICE int signed_byte(words word, int index) { return int8_t(word >> 8 * index); }

// For look-ups, which are too few to be worth a version for each type.
DEVICE float weight_at(const Matrices &weights, int matrix, int row, int column) {
    pyllm_type type = weights.type;
    const char *start = weights.data + matrix * weights.bytes;
    if (type == PYLLM_F32)
        return reinterpret_cast<const float *>(start + row * weights.stride)[column];
    if (is_float(type)) {
        uint32_t bits = reinterpret_cast<const uint16_t *>(start + row * weights.stride)[column];
        return type == PYLLM_F16 ? from_half(bits) : __uint_as_float(bits << 16);
    }
    format layout = format_of(type);
    const char *segment = start + row / STRIP * weights.stride + int64_t(column / SEGMENT) * segment_bytes(type);
    block_view block = block_in(type, segment, row % STRIP, column % SEGMENT / layout.block_size);
    int index = column % layout.block_size, group = index / layout.group_size;
    float factor = unpack_factor(type, block, group), offset = unpack_offset(type, block, group);
    if (has_large_blocks(type)) {
        factor *= signed_byte(unpack_scales(type, block, group / 4), group % 4);
        offset *= signed_byte(unpack_minimums(type, block, group / 4), group % 4);
    }
    return factor * float(unpack_codes(type, block, index / 4) >> index % 4 * 8 & 0xff) + offset;
}
