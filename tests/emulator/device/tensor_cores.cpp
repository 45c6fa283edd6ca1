// mma.sync.aligned.m16n8k*.row.col.
//
// The PTX manual's layouts are all one layout if depth is counted in 32-bit words. Lane `4 * group + member` has:
//   register r of A:  row `group + 8 * (r % 2)`,  word `member + 4 * (r / 2)`
//   register r of B:  column `group`,             word `member + 4 * r`
//   register r of C:  row `group + 8 * (r / 2)`,  column `2 * member + r % 2`
// and a word's elements go from its low bits to its high bits.
#include "cuda/kernels/ptx.cuh"

namespace emulator {
namespace {

constexpr int ROWS = 16, COLUMNS = 8;

// `Real` holds a product of two elements exactly. It holds the integers' sums exactly too.
struct Bytes {
    using Sum = int;
    using Real = float;
    static constexpr int PER_WORD = 4;
    static float element(uint32_t word, int index) { return int32_t(word << (24 - 8 * index)) >> 24; }
};

struct Halves {
    using Sum = float;
    using Real = double;
    static constexpr int PER_WORD = 2;

    // Without branches or subnormal floats, so that it is quick in vectors.
    static float element(uint32_t word, int index) {
        uint32_t bits = word >> 16 * index;
        int32_t size = bits & 0x7FFF, is_small = -(size < 0x400), is_special = -(size >= 0x7C00);
        uint32_t small = __float_as_uint(size * 0x1p-24f),
                 large = ((size << 13) + (112 << 23)) | (is_special & 0x7F800000);
        return __uint_as_float((small & is_small) | (large & ~is_small) | (bits & 0x8000) << 16);
    }
};

struct TensorFloats {
    using Sum = float;
    using Real = double;
    static constexpr int PER_WORD = 1;
    static float element(uint32_t word, int) { return __uint_as_float(word & ~0x1FFFu); }
};

int accumulate(int sum, float products) { return unsigned(sum) + int(products); }

// Tensor cores round toward zero.
float accumulate(float sum, double products) {
    constexpr uint64_t EXTRA_BITS = (1 << 29) - 1;
    return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, sum + products) & ~EXTRA_BITS);
}

template <class Format, int WORDS, int COUNT>
void decode(typename Format::Real (&to)[WORDS * Format::PER_WORD][COUNT], const uint32_t (&words)[WORDS][COUNT]) {
    for (int word = 0; word < WORDS; word++)
#pragma GCC unroll 4
        for (int index = 0; index < Format::PER_WORD; index++)
#pragma GCC unroll 1
            for (int place = 0; place < COUNT; place++)
                to[word * Format::PER_WORD + index][place] = Format::element(words[word][place], index);
}

template <class Real, int DEPTH>
void multiply(Real (&products)[COLUMNS][ROWS], const Real (&a)[DEPTH][ROWS], const Real (&b)[DEPTH][COLUMNS]) {
    typedef Real Vector __attribute__((vector_size(32), aligned(sizeof(Real))));
    for (int row = 0; row < ROWS; row += sizeof(Vector) / sizeof(Real)) {
        Vector sums[COLUMNS] = {};
#pragma GCC unroll 2
        for (int depth = 0; depth < DEPTH; depth++)
#pragma GCC unroll 8
            for (int column = 0; column < COLUMNS; column++)
                sums[column] += *reinterpret_cast<const Vector *>(&a[depth][row]) * b[depth][column];
#pragma GCC unroll 8
        for (int column = 0; column < COLUMNS; column++)
            *reinterpret_cast<Vector *>(&products[column][row]) = sums[column];
    }
}

template <class Format, int DEPTH> void complete_product(const Lanes &lanes) {
    using Sum = typename Format::Sum;
    constexpr int WORDS = DEPTH / Format::PER_WORD;

    uint32_t a_words[WORDS][ROWS], b_words[WORDS][COLUMNS];
    Sum sums[COLUMNS][ROWS];
    for (unsigned lane = 0; lane < warpSize; lane++) {
        auto &own = *static_cast<Product<Sum> *>(lanes[lane]);
        unsigned group = lane / 4, member = lane % 4;
        for (int r = 0; r < WORDS / 2; r++)
            a_words[member + 4 * (r / 2)][group + 8 * (r % 2)] = own.a[r];
        for (int r = 0; r < WORDS / 4; r++)
            b_words[member + 4 * r][group] = own.b[r];
        for (int r = 0; r < 4; r++)
            sums[2 * member + r % 2][group + 8 * (r / 2)] = own.sums[r];
    }

    alignas(32) typename Format::Real a[DEPTH][ROWS], b[DEPTH][COLUMNS], products[COLUMNS][ROWS];
    decode<Format>(a, a_words);
    decode<Format>(b, b_words);
    multiply(products, a, b);
    for (int column = 0; column < COLUMNS; column++)
#pragma GCC unroll 1
        for (int row = 0; row < ROWS; row++)
            sums[column][row] = accumulate(sums[column][row], products[column][row]);

    for (unsigned lane = 0; lane < warpSize; lane++)
        for (int r = 0; r < 4; r++)
            static_cast<Product<Sum> *>(lanes[lane])->sums[r] = sums[lane % 4 * 2 + r % 2][lane / 4 + 8 * (r / 2)];
}

} // namespace

const Collective product_s8_k32{"mma.m16n8k32.s8", complete_product<Bytes, 32>};
const Collective product_s8_k16{"mma.m16n8k16.s8", complete_product<Bytes, 16>};
const Collective product_f16_k16{"mma.m16n8k16.f16", complete_product<Halves, 16>};
const Collective product_tf32_k8{"mma.m16n8k8.tf32", complete_product<TensorFloats, 8>};

} // namespace emulator
