// Quantized weights times many vectors, on the tensor cores' integer path.
//
// A warp takes a strip, and a block's warps share 64 vectors. Segments arrive in shared memory still packed, one ahead
// of the arithmetic, and each lane unpacks just its own fragments.
#include "cuda/kernels/products.cuh"

namespace {

// A vector's segment in shared memory: its codes, then the rest of its blocks, then a gap that spreads the banks.
constexpr int VECTOR_BYTES = sizeof(activation_256) + 16, TILE = 8, RUNS = SEGMENT / 32, MOST_WARPS = 8;
static_assert(sizeof(activation_256) == RUNS * sizeof(activation_32));

struct Shared {
    const char *inputs[MANY];
    char vectors[2][MANY][VECTOR_BYTES];
    // Then two segments for each warp.
};

template <pyllm_type TYPE> DEVICE void fetch_vectors(const Task &task, int segment, Shared &shared) {
    const bool is_large = segment_blocks(TYPE) == 1;
    const int size = is_large ? 16 : 8, granules = sizeof(activation_256) / size;
    IN_PARALLEL(index, task.batch.count * granules) {
        int granule = index % granules, block = granule / 5, part = granule % 5;
        const char *input = shared.inputs[index / granules];
        const char *source = input + int64_t(segment) * sizeof(activation_256) + granule * size;
        char *target = shared.vectors[segment % 2][index / granules];
        bool is_present = segment * SEGMENT + 32 * block < task.product.weights.columns;
        if (is_large)
            copy_async<16>(target + granule * size, source);
        else // a block of 32 is a granule of floats and four of codes
            copy_async<8>(target + (part ? 32 * block + 8 * (part - 1) : SEGMENT + 8 * block),
                          is_present ? source : input, is_present);
    }
}

// A lane's share of a strip's segment. Index 0 or 1 of each array is for its upper or its lower row.
template <pyllm_type TYPE> struct Fragments {
    uint32_t codes[RUNS][4], scales[2][4], minimums[2][4];
    float factors[2][2 * RUNS], offsets[2][2 * RUNS]; // the compiler drops what a type does not use

    DEVICE explicit Fragments(const char *segment) {
        const int blocks = segment_blocks(TYPE), runs = RUNS / blocks, groups = blocks > 1 ? block_groups(TYPE) : 1;
        UNROLLED
        for (int half = 0; half < 2; half++) {
            UNROLLED
            for (int index = 0; index < blocks; index++) {
                block_view block = block_in(TYPE, segment, fragment_row() + 8 * half, index);
                UNROLLED
                for (int group = 0; group < groups; group++) {
                    factors[half][index * groups + group] = unpack_factor(TYPE, block, group);
                    offsets[half][index * groups + group] = unpack_offset(TYPE, block, group);
                }
                UNROLLED
                for (int piece = 0; piece < 2 * runs; piece++)
                    codes[index * runs + piece / 2][piece % 2 * 2 + half] =
                        signed_codes(TYPE, block, 4 * piece | fragment_pair());
                if (blocks > 1)
                    continue;
                read_minimums(TYPE, block, minimums[half]);
                UNROLLED
                for (int word = 0; word < block_groups(TYPE) / 4; word++)
                    scales[half][word] = unpack_scales(TYPE, block, word);
            }
        }
    }

    // Adds the terms of 8 vectors. Sum `index` is of row `index / 2` and of the lane's vector `index % 2`.
    DEVICE void multiply(const char *vectors, float (&sums)[4]) const {
        const char *own = vectors + 2 * fragment_pair() * VECTOR_BYTES;
        int totals[4] = {};
        float terms[4] = {};
        UNROLLED
        for (int run = 0; run < RUNS; run += 2) {
            uint32_t x[4];
            load_matrices(x, vectors + lane_number() % 8 * VECTOR_BYTES + 32 * run + lane_number() / 8 * 16);
            UNROLLED
            for (int next = 0; next < 2; next++) {
                if (segment_blocks(TYPE) == 1)
                    add_scaled_run(run + next, x[2 * next], x[2 * next + 1], totals);
                else
                    add_run(run + next, x[2 * next], x[2 * next + 1], own, terms);
            }
        }
        UNROLLED
        for (int index = 0; index < 4; index++) {
            const auto &x = *reinterpret_cast<const activation_256 *>(own + index % 2 * VECTOR_BYTES);
            sums[index] += segment_blocks(TYPE) > 1 ? terms[index]
                                                    : block_term<TYPE>(factors[index / 2][0], offsets[index / 2][0],
                                                                       totals[index], minimums[index / 2], x);
        }
    }

    // Adds the products of a run, or of one of its halves, to `dots`.
    DEVICE void multiply_part(int run, int part, uint32_t low, uint32_t high, int (&dots)[4]) const {
        if (part_size(TYPE) == 32)
            mma_s8_k32(dots, codes[run], low, high);
        else
            mma_s8_k16(dots, codes[run][2 * part], codes[run][2 * part + 1], part ? high : low);
    }

    DEVICE void add_scaled_run(int run, uint32_t low, uint32_t high, int (&totals)[4]) const {
        UNROLLED
        for (int part = 0; part < 32 / part_size(TYPE); part++) {
            int dots[4] = {}, group = 32 * run / part_size(TYPE) + part;
            multiply_part(run, part, low, high, dots);
            UNROLLED
            for (int index = 0; index < 4; index++)
                totals[index] += dots[index] * signed_byte(scales[index / 2][group / 4], group % 4);
        }
    }

    DEVICE void add_run(int run, uint32_t low, uint32_t high, const char *own, float (&terms)[4]) const {
        // A small integer that is added to these bits is added to the float, which is cheaper than converting it.
        constexpr float SHIFT = 0x1.8p23f;
        const int bits = __float_as_int(SHIFT);
        UNROLLED
        for (int part = 0; part < 32 / part_size(TYPE); part++) {
            int dots[4] = {bits, bits, bits, bits}, group = 32 * run / format_of(TYPE).group_size + part;
            multiply_part(run, part, low, high, dots);
            UNROLLED
            for (int index = 0; index < 4; index++)
                terms[index] =
                    add_part<TYPE>(terms[index], factors[index / 2][group], offsets[index / 2][group],
                                   __int_as_float(dots[index]) - SHIFT,
                                   reinterpret_cast<const float2 *>(own + index % 2 * VECTOR_BYTES + SEGMENT)[run]);
        }
    }
};

// With their many factors, these types take more registers than two blocks of threads would leave.
constexpr int resident_blocks(pyllm_type type) {
    return type == PYLLM_Q4_1 || type == PYLLM_Q5_1 || type == PYLLM_NVFP4 || type == PYLLM_Q2_0 ? 1 : 2;
}

template <pyllm_type TYPE>
__global__ __launch_bounds__(MOST_WARPS *WARP,
                             resident_blocks(TYPE)) void quantized_many(const __grid_constant__ Products products) {
    const Task task = find_task(products);
    if (task.batch.count == 0)
        return;
    Shared &shared = *reinterpret_cast<Shared *>(shared_memory());
    const int bytes = segment_bytes(TYPE), first_row = task.first_row + warp_number() * STRIP;
    const bool has_rows = first_row < task.product.weights.rows;
    const char *strip = task.matrix() + first_row / STRIP * task.product.weights.stride;
    char *segments = shared_memory() + sizeof(Shared) + warp_number() * 2 * bytes;
    auto fetch = [&](int segment) {
        for (int at = 16 * lane_number(); has_rows && at < bytes; at += 16 * WARP)
            copy_async<16>(segments + segment % 2 * bytes + at, strip + int64_t(segment) * bytes + at);
        fetch_vectors<TYPE>(task, segment, shared);
        commit_copies();
    };
    IN_PARALLEL(member, task.batch.count) { shared.inputs[member] = task.input(member); }
    __syncthreads();
    fetch(0);

    float sums[MANY / TILE][4] = {};
    for (int segment = 0; segment < task.segments(); segment++) {
        wait_for_copies<0>();
        __syncthreads(); // this segment is here, and nobody still reads the one before
        if (segment + 1 < task.segments())
            fetch(segment + 1);
        if (!has_rows)
            continue;
        const Fragments<TYPE> fragments(segments + segment % 2 * bytes);
        UNROLLED
        for (int tile = 0; tile < MANY / TILE; tile++)
            if (tile * TILE < task.batch.count)
                fragments.multiply(shared.vectors[segment % 2][tile * TILE], sums[tile]);
    }
    UNROLLED
    for (int tile = 0; tile < MANY / TILE; tile++)
        store_tile(task, first_row, tile * TILE, sums[tile]);
}

} // namespace

void launch_quantized_many(Target target, Products &products) {
    pyllm_type type = products.items[0].weights.type;
    int warp_bytes = 2 * segment_bytes(type),
        warps = smaller(MOST_WARPS, (MOST_SHARED_BYTES - sizeof(Shared)) / warp_bytes);
    while (warps > 2 && products.cut_into(warps * STRIP) < target.multiprocessors)
        warps /= 2;
    Shape shape = {products.cut_into(warps * STRIP), warps * WARP, int(sizeof(Shared)) + warps * warp_bytes};
#define LAUNCH(TYPE)  \
    if (type == TYPE) \
        launch(target, shape, quantized_many<TYPE>, products);
    QUANTIZED_TYPES(LAUNCH)
}
