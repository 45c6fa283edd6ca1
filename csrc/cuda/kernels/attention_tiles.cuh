// The two products of attention, for each type of sheet: 16 queries, times 16 positions by 16 columns of a chunk.
//
// The left side is floats in the layout of two neighbouring fragments of sums, so weights go from one product into the
// next without leaving their lanes. Values are made finite as they are read, because a position that a query cannot see
// has a weight of 0, which hides only what is finite. A cache write spoils the key of a value that is not.
#pragma once

#include "cuda/kernels/split.cuh"

// A chunk is 128 bytes of each position of a span. The gap spreads its rows over the banks, and holds the scales of
// a quantized one: those of 8 positions in each gap, and block after block.
constexpr int CHUNK_WIDTH = 128, CHUNK_STRIDE = CHUNK_WIDTH + 16, CHUNK_BYTES = SPAN * CHUNK_STRIDE;

using TilePair = float[2][4];

constexpr float WEIGHT_SCALE = 0x1p15f; // so that small weights keep their precision in halves

// Where in a chunk a product's right side starts.
struct Corner {
    const char *chunk;
    int position, column;

    DEVICE const char *at(int row, int byte) const { return chunk + (position + row) * CHUNK_STRIDE + byte; }

    DEVICE const char *scale(int row) const {
        int index = column / CACHE_BLOCK * SPAN + position + row;
        return chunk + index / 8 * CHUNK_STRIDE + CHUNK_WIDTH + index % 8 * 2;
    }
};

struct HalfTiles {
    uint32_t large[4], small[4];

    DEVICE HalfTiles() {}
    DEVICE explicit HalfTiles(const TilePair &left) {
        UNROLLED
        for (int index = 0; index < 4; index++) {
            Split both = split_to_halves(left[index / 2][index % 2 * 2], left[index / 2][index % 2 * 2 + 1]);
            large[index] = both.large, small[index] = both.small;
        }
    }

    DEVICE void add_product(const uint32_t (&right)[4], TilePair &sums) const {
        UNROLLED
        for (int tile = 0; tile < 2; tile++) {
            float terms[4] = {};
            mma_f16_k16(terms, small, right[2 * tile], right[2 * tile + 1]);
            mma_f16_k16(terms, large, right[2 * tile], right[2 * tile + 1]);
            add_to(sums[tile], terms);
        }
    }

    DEVICE void times_keys(const Corner &corner, pyllm_type, TilePair &sums) const {
        uint32_t keys[4], lane = lane_number();
        load_matrices(keys, corner.at(lane / 16 * 8 + lane % 8, 2 * corner.column + lane / 8 % 2 * 16));
        add_product(keys, sums);
    }

    DEVICE void times_values(const Corner &corner, pyllm_type, TilePair &sums) const {
        uint32_t values[4], lane = lane_number();
        load_matrices_transposed(values, corner.at(lane % 16, 2 * corner.column + lane / 16 * 16));
        UNROLLED
        for (int index = 0; index < 4; index++)
            values[index] = larger_halves(values[index], 0xfbfffbff); // the lowest, since the cache has no infinities
        add_product(values, sums);
    }
};

// A code times its scale is exactly the sum of two halves.
struct CodeTiles : HalfTiles {
    using HalfTiles::HalfTiles;
    static constexpr uint32_t SIGNS = 0x80008000;

    static DEVICE int first_byte(const Corner &corner, pyllm_type type) {
        return type == PYLLM_Q4_0 ? corner.column / CACHE_BLOCK * block_cells(type) : corner.column;
    }

    // `cells` has a byte in each half. Beside 1024, a half's last place is 1.
    static DEVICE Split expand(const Corner &corner, pyllm_type type, uint32_t cells, uint32_t scales) {
        constexpr uint32_t ONE = 0x3c003c00, MINUS_1032 = 0xe408e408, MINUS_1152 = 0xe480e480;
        uint32_t biased =
            type == PYLLM_Q4_0 ? cells >> corner.column % CACHE_BLOCK / 4 & 0x000f000f : cells ^ 0x00800080;
        uint32_t codes = multiply_add_halves(biased | 0x64006400, ONE, type == PYLLM_Q4_0 ? MINUS_1032 : MINUS_1152);
        uint32_t rounded = multiply_add_halves(codes, scales, 0);
        return {rounded, multiply_add_halves(codes, scales, rounded ^ SIGNS)};
    }

    // `right(tile, half)` is that half of the tile's depth.
    template <typename Right> DEVICE void add_product(TilePair &sums, Right right) const {
        UNROLLED
        for (int tile = 0; tile < 2; tile++) {
            const Split b[] = {right(tile, 0), right(tile, 1)};
            float terms[4] = {};
            mma_f16_k16(terms, small, b[0].small, b[1].small);
            mma_f16_k16(terms, large, b[0].small, b[1].small);
            mma_f16_k16(terms, small, b[0].large, b[1].large);
            mma_f16_k16(terms, large, b[0].large, b[1].large);
            add_to(sums[tile], terms);
        }
    }

    DEVICE void times_keys(const Corner &corner, pyllm_type type, TilePair &sums) const {
        add_product(sums, [&](int tile, int half) {
            int row = 8 * tile + fragment_row(), byte = first_byte(corner, type) + 8 * half + 2 * fragment_pair();
            uint32_t cells = *reinterpret_cast<const uint16_t *>(corner.at(row, byte));
            uint32_t scale = *reinterpret_cast<const uint16_t *>(corner.scale(row));
            return expand(corner, type, __byte_perm(cells, 0, 0x4140), scale * 0x10001);
        });
    }

    DEVICE void times_values(const Corner &corner, pyllm_type type, TilePair &sums) const {
        constexpr uint32_t MINUS_8000 = 0xefd0efd0; // no scale that a write gives is larger
        add_product(sums, [&](int tile, int half) {
            int row = 8 * half + 2 * fragment_pair(), byte = first_byte(corner, type) + 8 * tile + fragment_row();
            uint32_t cells = uint8_t(*corner.at(row, byte)) | uint8_t(*corner.at(row + 1, byte)) << 16;
            uint32_t scales = larger_halves(*reinterpret_cast<const uint32_t *>(corner.scale(row)), MINUS_8000);
            return expand(corner, type, cells, larger_halves(scales ^ SIGNS, MINUS_8000) ^ SIGNS);
        });
    }
};

struct FloatTiles {
    TilePair left;

    DEVICE FloatTiles() {}
    DEVICE explicit FloatTiles(const TilePair &from) {
        UNROLLED
        for (int index = 0; index < 8; index++)
            left[index / 4][index % 4] = from[index / 4][index % 4];
    }

    // `right(depth, across)` is an element of the right side.
    template <typename Right> DEVICE void add_product(TilePair &sums, Right right) const {
        UNROLLED
        for (int index = 0; index < 4; index++) {
            int tile = index / 2, half = index % 2, depth = 8 * half + 2 * fragment_pair(),
                across = 8 * tile + fragment_row();
            const Split a[] = {split_to_tf32(left[half][0]), split_to_tf32(left[half][2]), split_to_tf32(left[half][1]),
                               split_to_tf32(left[half][3])};
            const Split b[] = {split_to_tf32(right(depth, across)), split_to_tf32(right(depth + 1, across))};
            const uint32_t large[] = {a[0].large, a[1].large, a[2].large, a[3].large};
            const uint32_t small[] = {a[0].small, a[1].small, a[2].small, a[3].small};
            float terms[4] = {};
            mma_tf32_k8(terms, small, b[0].small, b[1].small);
            mma_tf32_k8(terms, small, b[0].large, b[1].large);
            mma_tf32_k8(terms, large, b[0].small, b[1].small);
            mma_tf32_k8(terms, large, b[0].large, b[1].large);
            add_to(sums[tile], terms);
        }
    }

    static DEVICE float at(const Corner &corner, int position, int column) {
        return reinterpret_cast<const float *>(corner.at(position, 0))[corner.column + column];
    }

    DEVICE void times_keys(const Corner &corner, pyllm_type, TilePair &sums) const {
        add_product(sums, [&](int column, int position) { return at(corner, position, column); });
    }

    DEVICE void times_values(const Corner &corner, pyllm_type, TilePair &sums) const {
        constexpr float LARGEST_TF32 = 0x1.ffcp127f;
        add_product(sums, [&](int position, int column) {
            return fminf(fmaxf(at(corner, position, column), -LARGEST_TF32), LARGEST_TF32);
        });
    }
};
