// Products with weights of floats. Every batch size takes the tensor cores' TF32 path, which holds F16 and BF16
// exactly.
//
// The order of the columns within a product is free, so each lane takes 8 neighbours of a step's 32, in wide loads.
#include "cuda/kernels/products.cuh"
#include "cuda/kernels/split.cuh"

namespace {

constexpr int WARPS = 8, TILE = 8, OWN = FLOAT_STEP / 4;

// A lane's share of a step of a strip, as it is in memory.
template <pyllm_type TYPE> struct Weights {
    static constexpr int PIECES = TYPE == PYLLM_F32 ? 2 : 1;
    uint4 pieces[2][PIECES];

    DEVICE void load(const Task &task, int first_row, int column) {
        const Matrices &weights = task.product.weights;
        UNROLLED
        for (int half = 0; half < 2; half++) {
            int row = min(first_row + fragment_row() + 8 * half, weights.rows - 1);
            const uint4 *source = reinterpret_cast<const uint4 *>(task.matrix() + row * weights.stride);
            UNROLLED
            for (int piece = 0; piece < PIECES; piece++)
                pieces[half][piece] = source[(column / OWN + fragment_pair()) * PIECES + piece];
        }
    }

    DEVICE Split at(int half, int index) const {
        int word = index * PIECES / 2;
        uint4 piece = pieces[half][word / 4];
        uint32_t bits = word % 4 == 0 ? piece.x : word % 4 == 1 ? piece.y : word % 4 == 2 ? piece.z : piece.w;
        if (TYPE == PYLLM_F32)
            return split_to_tf32(__uint_as_float(bits));
        bits = index % 2 ? bits >> 16 : bits & 0xffff;
        return {TYPE == PYLLM_F16 ? __float_as_uint(from_half(bits)) : bits << 16, 0};
    }
};

// A lane's share of a step of one vector.
struct Activations {
    Split values[OWN];

    DEVICE Activations(const float *vector, int column, int columns) {
        const float *own = vector + (column += OWN * fragment_pair());
        float x[OWN];
        if (column + OWN <= columns && reinterpret_cast<uintptr_t>(own) % sizeof(float4) == 0) {
            float4 a = reinterpret_cast<const float4 *>(own)[0], b = reinterpret_cast<const float4 *>(own)[1];
            x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
        } else {
            UNROLLED
            for (int index = 0; index < OWN; index++)
                x[index] = column + index < columns ? own[index] : 0;
        }
        UNROLLED
        for (int index = 0; index < OWN; index++)
            values[index] = split_to_tf32(x[index]);
    }
};

template <pyllm_type TYPE> DEVICE void add_step(const Weights<TYPE> &weights, const Activations &x, float (&terms)[4]) {
    float large[4] = {}, small[4] = {};
    auto add = [&](float (&sums)[4], uint32_t Split::*of_weights, uint32_t Split::*of_x) {
        UNROLLED
        for (int index = 0; index < OWN; index += 2)
            mma_tf32_k8(sums,
                        {weights.at(0, index).*of_weights, weights.at(1, index).*of_weights,
                         weights.at(0, index + 1).*of_weights, weights.at(1, index + 1).*of_weights},
                        x.values[index].*of_x, x.values[index + 1].*of_x);
    };
    if (TYPE == PYLLM_F32) {
        add(small, &Split::small, &Split::small);
        add(small, &Split::small, &Split::large);
    }
    add(small, &Split::large, &Split::small);
    add(large, &Split::large, &Split::large);
    UNROLLED
    for (int index = 0; index < 4; index++) // an infinity times a small part of 0 is NaN
        terms[index] += fabsf(large[index]) == INFINITY ? large[index] : large[index] + small[index];
}

// The lanes of a vector that the batch lacks repeat its last.
DEVICE const float *vector_of(const Task &task, int first_member) {
    return reinterpret_cast<const float *>(task.input(min(first_member + fragment_row(), task.batch.count - 1)));
}

// A block takes a strip, and a warp a segment of it.
template <pyllm_type TYPE>
__global__ __launch_bounds__(WARPS *WARP, 2) void floats_few(const __grid_constant__ Products products) {
    const Task task = find_task(products);
    if (task.batch.count == 0)
        return;
    constexpr int STEPS_IN_FLIGHT = 4 / Weights<TYPE>::PIECES;
    const float *vector = vector_of(task, 0);
    int columns = task.product.weights.columns;
    add_segments(task, WARP, [&](int segment, float *results) {
        float terms[4] = {};
        ROLLED
        for (int start = segment * SEGMENT; start < min(columns, (segment + 1) * SEGMENT);
             start += STEPS_IN_FLIGHT * FLOAT_STEP) {
            Weights<TYPE> weights[STEPS_IN_FLIGHT];
            UNROLLED
            for (int step = 0; step < STEPS_IN_FLIGHT; step++)
                weights[step].load(task, task.first_row,
                                   start + (start + step * FLOAT_STEP < columns) * step * FLOAT_STEP);
            UNROLLED
            for (int step = 0; step < STEPS_IN_FLIGHT; step++)
                if (int column = start + step * FLOAT_STEP; column < columns)
                    add_step(weights[step], Activations(vector, column, columns), terms);
        }
        UNROLLED
        for (int index = 0; index < 4; index++)
            if (int member = 2 * fragment_pair() + index % 2; member < task.batch.count)
                results[member * STRIP + fragment_row() + index / 2 * 8] = terms[index];
    });
}

// A warp takes 32 rows and 32 vectors. A block's warps share what they read through the level 1 cache.
constexpr int STRIPS = 2, TILES = 4, WARPS_ACROSS = MANY / (TILES * TILE);

template <pyllm_type TYPE>
__global__ __launch_bounds__(WARPS *WARP) void floats_many(const __grid_constant__ Products products) {
    const Task task = find_task(products);
    int first_row = task.first_row + warp_number() / WARPS_ACROSS * STRIPS * STRIP;
    int first_member = warp_number() % WARPS_ACROSS * TILES * TILE, columns = task.product.weights.columns;
    if (first_member >= task.batch.count || first_row >= task.product.weights.rows)
        return;
    const float *vectors[TILES];
    UNROLLED
    for (int tile = 0; tile < TILES; tile++)
        vectors[tile] = vector_of(task, first_member + tile * TILE);
    Weights<TYPE> upcoming[STRIPS];
    auto fetch = [&](int column) {
        UNROLLED
        for (int strip = 0; strip < STRIPS; strip++)
            upcoming[strip].load(task, first_row + strip * STRIP, column);
    };
    fetch(0);

    float sums[STRIPS * TILES][4] = {};
    for (int start = 0; start < columns; start += SEGMENT) {
        float terms[STRIPS * TILES][4] = {};
        ROLLED
        for (int column = start; column < min(columns, start + SEGMENT); column += FLOAT_STEP) {
            const Weights<TYPE> weights[STRIPS] = {upcoming[0], upcoming[1]};
            if (column + FLOAT_STEP < columns)
                fetch(column + FLOAT_STEP);
            UNROLLED
            for (int tile = 0; tile < TILES; tile++) {
                if (first_member + tile * TILE >= task.batch.count)
                    break;
                const Activations x(vectors[tile], column, columns);
                UNROLLED
                for (int strip = 0; strip < STRIPS; strip++)
                    add_step(weights[strip], x, terms[tile * STRIPS + strip]);
            }
        }
        UNROLLED
        for (int index = 0; index < STRIPS * TILES; index++)
            add_to(sums[index], terms[index]);
    }
    UNROLLED
    for (int index = 0; index < STRIPS * TILES; index++)
        store_tile(task, first_row + index % STRIPS * STRIP, first_member + index / STRIPS * TILE, sums[index]);
}

template <pyllm_type TYPE> void launch_typed(Target target, Products &products, bool are_few) {
    int warps = smaller(divide_up(products.longest_columns(), SEGMENT), WARPS);
    if (are_few)
        return launch(target, {products.cut_into(STRIP), warps * WARP, terms_bytes(products)}, floats_few<TYPE>,
                      products);
    int rows = WARPS / WARPS_ACROSS * STRIPS * STRIP;
    while (rows > STRIPS * STRIP && products.cut_into(rows) < target.multiprocessors)
        rows /= 2;
    launch(target, {products.cut_into(rows), rows / (STRIPS * STRIP) * WARPS_ACROSS * WARP}, floats_many<TYPE>,
           products);
}

} // namespace

void launch_floats(Target target, Products &products, bool are_few) {
    switch (products.items[0].weights.type) {
    case PYLLM_F16: return launch_typed<PYLLM_F16>(target, products, are_few);
    case PYLLM_BF16: return launch_typed<PYLLM_BF16>(target, products, are_few);
    default: return launch_typed<PYLLM_F32>(target, products, are_few);
    }
}
