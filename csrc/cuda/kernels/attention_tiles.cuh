// The two products of attention, for each type of cache: 16 queries, times 16 positions by 16 columns of a chunk.
//
// The left side is floats in the layout of two neighbouring fragments of sums, so weights go from one product into the
// next without leaving their lanes. Values are made finite as they are read, because a position that a query cannot see
// has a weight of 0, which hides only what is finite. A cache write spoils the key of a value that is not.
#pragma once

#include "cuda/kernels/split.cuh"

// A chunk is 128 bytes of each position of a span. The gap spreads its rows over the banks.
constexpr int CHUNK_WIDTH = 128, CHUNK_STRIDE = CHUNK_WIDTH + 16, CHUNK_BYTES = SPAN * CHUNK_STRIDE;

using TilePair = float[2][4];

struct HalfTiles {
    using Element = uint16_t;
    static constexpr float WEIGHT_SCALE = 0x1p15f; // so that small weights keep their precision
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

    DEVICE void times_keys(const char *corner, TilePair &sums) const {
        uint32_t keys[4], lane = lane_number();
        load_matrices(keys, corner + (lane / 16 * 8 + lane % 8) * CHUNK_STRIDE + lane / 8 % 2 * 16);
        add_product(keys, sums);
    }

    DEVICE void times_values(const char *corner, TilePair &sums) const {
        uint32_t values[4], lane = lane_number();
        load_matrices_transposed(values, corner + lane % 16 * CHUNK_STRIDE + lane / 16 * 16);
        UNROLLED
        for (int index = 0; index < 4; index++)
            values[index] = larger_halves(values[index], 0xfbfffbff); // the lowest, since the cache has no infinities
        add_product(values, sums);
    }
};

struct FloatTiles {
    using Element = float;
    static constexpr float WEIGHT_SCALE = 1;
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

    static DEVICE float at(const char *corner, int position, int column) {
        return reinterpret_cast<const float *>(corner + position * CHUNK_STRIDE)[column];
    }

    DEVICE void times_keys(const char *corner, TilePair &sums) const {
        add_product(sums, [&](int column, int position) { return at(corner, position, column); });
    }

    DEVICE void times_values(const char *corner, TilePair &sums) const {
        constexpr float LARGEST_TF32 = 0x1.ffcp127f;
        add_product(sums, [&](int position, int column) {
            return fminf(fmaxf(at(corner, position, column), -LARGEST_TF32), LARGEST_TF32);
        });
    }
};
