// Quantized weights times a few vectors, which is bound by reading. A thread takes one row's segment straight into its
// registers, with all of its loads in flight at once, and a block takes a strip.
#include "cuda/kernels/products.cuh"

namespace {

constexpr int THREADS = 256;

template <pyllm_type TYPE> struct RowSegment {
    uint32_t data[SEGMENT / 4], lones[SEGMENT / 32]; // the compiler drops what a type does not use

    DEVICE RowSegment(const char *segment, int row) {
        UNROLLED
        for (int piece = 0; piece < segment_words(TYPE) / 4; piece++) {
            uint4 four = reinterpret_cast<const uint4 *>(segment)[piece * STRIP + row];
            data[4 * piece] = four.x, data[4 * piece + 1] = four.y;
            data[4 * piece + 2] = four.z, data[4 * piece + 3] = four.w;
        }
        UNROLLED
        for (int index = 0; index < segment_blocks(TYPE); index++)
            lones[index] = lone_number(TYPE, segment, row, index);
    }

    DEVICE block_view block(int index) const {
        return {data, 4, unsigned(index * format_of(TYPE).word_count), lones[index]};
    }

    DEVICE float times(const activation_32 *activations, int runs) const {
        const int size = part_size(TYPE), block_size = format_of(TYPE).block_size;
        float term = 0;
        UNROLLED
        for (int column = 0; column < SEGMENT; column += size) {
            if (column / 32 >= runs)
                break;
            const activation_32 &x = activations[column / 32];
            const block_view own = block(column / block_size);
            int dot = 0, quad = column % block_size / 4, group = column % block_size / format_of(TYPE).group_size;
            UNROLLED
            for (int pair = 0; pair < size / 8; pair++) {
                uint2 codes = reinterpret_cast<const uint2 *>(x.codes + column % 32)[pair];
                dot = __dp4a(int(signed_codes(TYPE, own, quad + 2 * pair)), int(codes.x), dot);
                dot = __dp4a(int(signed_codes(TYPE, own, quad + 2 * pair + 1)), int(codes.y), dot);
            }
            term = add_part<TYPE>(term, unpack_factor(TYPE, own, group), unpack_offset(TYPE, own, group), dot,
                                  *reinterpret_cast<const float2 *>(&x));
        }
        return term;
    }

    DEVICE float times(const activation_256 &x) const {
        const int pieces = format_of(TYPE).group_size / 16;
        int total = 0;
        UNROLLED
        for (int group = 0; group < SEGMENT / 16 / pieces; group++) {
            int dot = 0;
            UNROLLED
            for (int piece = group * pieces; piece < (group + 1) * pieces; piece++) {
                uint4 four = reinterpret_cast<const uint4 *>(x.codes)[piece];
                const uint32_t codes[] = {four.x, four.y, four.z, four.w};
                UNROLLED
                for (int quad = 0; quad < 4; quad++)
                    dot = __dp4a(int(signed_codes(TYPE, block(0), 4 * piece + quad)), int(codes[quad]), dot);
            }
            total += dot * signed_byte(unpack_scales(TYPE, block(0), group / 4), group % 4);
        }
        uint32_t minimums[4];
        read_minimums(TYPE, block(0), minimums);
        return block_term<TYPE>(unpack_factor(TYPE, block(0), 0), unpack_offset(TYPE, block(0), 0), total, minimums, x);
    }
};

// Unpacking these types takes more registers than two blocks of threads would leave.
constexpr int resident_blocks(pyllm_type type) { return type == PYLLM_Q3_K || type == PYLLM_IQ3_S ? 1 : 2; }

template <pyllm_type TYPE>
__global__ __launch_bounds__(THREADS,
                             resident_blocks(TYPE)) void quantized_few(const __grid_constant__ Products products) {
    const Task task = find_task(products);
    if (task.batch.count == 0)
        return;
    const Matrices &weights = task.product.weights;
    const char *strip = task.matrix() + task.first_row / STRIP * weights.stride;
    int row = thread_number() % STRIP;
    add_segments(task, STRIP, [&](int segment, float *terms) {
        const RowSegment<TYPE> own(strip + int64_t(segment) * segment_bytes(TYPE), row);
        ROLLED
        for (int member = 0; member < task.batch.count; member++) {
            const char *input = task.input(member);
            terms[member * STRIP + row] =
                segment_blocks(TYPE) == 1
                    ? own.times(reinterpret_cast<const activation_256 *>(input)[segment])
                    : own.times(reinterpret_cast<const activation_32 *>(input) + segment * (SEGMENT / 32),
                                (weights.columns - segment * SEGMENT) / 32);
        }
    });
}

} // namespace

void launch_quantized_few(Target target, Products &products) {
    int threads = smaller(round_up(STRIP * divide_up(products.longest_columns(), SEGMENT), WARP), THREADS);
    Shape shape = {products.cut_into(STRIP), threads, terms_bytes(products)};
#define LAUNCH(TYPE)                            \
    if (products.items[0].weights.type == TYPE) \
        launch(target, shape, quantized_few<TYPE>, products);
    QUANTIZED_TYPES(LAUNCH)
}
