// Each instruction applied to the operands that a test supplies.
#include "cuda/kernels/ptx.cuh"
#include "planted.h"

static __device__ unsigned place_in_grid() {
    return ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
}

static __global__ void add(uint32_t *output, const uint32_t *input, int addend) {
    output[place_in_grid()] = input[place_in_grid()] + addend;
}
ENLIST(add);

// A thread has ten words: four of A, two of B and four of C. It adds the product to C as many times as it is told.
template <class Sum, class Multiply>
static __device__ void run_product(uint32_t *output, const uint32_t *input, int times, Multiply multiply) {
    const uint32_t *own = input + 10 * place_in_grid();
    uint32_t a[4] = {own[0], own[1], own[2], own[3]}, b0 = own[4], b1 = own[5];
    Sum sums[4];
    memcpy(sums, own + 6, sizeof sums);
    for (int time = 0; time < times; time++)
        multiply(sums, a, b0, b1);
    memcpy(output + 4 * place_in_grid(), sums, sizeof sums);
}

static __global__ void s8_k32(uint32_t *output, const uint32_t *input, int times) {
    run_product<int>(output, input, times, [](auto &sums, auto &a, auto b0, auto b1) { mma_s8_k32(sums, a, b0, b1); });
}
ENLIST(s8_k32);

static __global__ void s8_k16(uint32_t *output, const uint32_t *input, int times) {
    run_product<int>(output, input, times,
                     [](auto &sums, auto &a, auto b0, auto) { mma_s8_k16(sums, a[0], a[1], b0); });
}
ENLIST(s8_k16);

static __global__ void f16_k16(uint32_t *output, const uint32_t *input, int times) {
    run_product<float>(output, input, times,
                       [](auto &sums, auto &a, auto b0, auto b1) { mma_f16_k16(sums, a, b0, b1); });
}
ENLIST(f16_k16);

static __global__ void tf32_k8(uint32_t *output, const uint32_t *input, int times) {
    run_product<float>(output, input, times,
                       [](auto &sums, auto &a, auto b0, auto b1) { mma_tf32_k8(sums, a, b0, b1); });
}
ENLIST(tf32_k8);

// The rows are put in shared memory backwards, so that each lane's address matters.
static __global__ void matrices(uint32_t *output, const uint32_t *input, int is_transposed) {
    char *row = shared_memory() + 16 * (31 - threadIdx.x);
    copy_async<16>(row, input + 4 * threadIdx.x);
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
    uint32_t fragments[4];
    is_transposed ? load_matrices_transposed(fragments, row) : load_matrices(fragments, row);
    memcpy(output + 4 * threadIdx.x, fragments, sizeof fragments);
}
ENLIST(matrices);

// A 16 by 16 matrix of halves times a 16 by 8 one, all in plain rows, with no knowledge of fragments but C's.
static __global__ void tile_product(uint32_t *output, const uint32_t *input, int) {
    auto *shared = reinterpret_cast<uint32_t *>(shared_memory());
    for (unsigned word = threadIdx.x; word < 128 + 64; word += 32)
        shared[word] = input[word];
    __syncwarp();
    uint32_t a[4], b[4];
    float sums[4] = {};
    load_matrices(a, shared + threadIdx.x % 16 * 8 + threadIdx.x / 16 * 4);
    load_matrices_transposed(b, shared + 128 + threadIdx.x % 16 * 4);
    mma_f16_k16(sums, a, b[0], b[1]);
    reinterpret_cast<float2 *>(output)[threadIdx.x] = make_float2(sums[0], sums[1]);
    reinterpret_cast<float2 *>(output)[threadIdx.x + 32] = make_float2(sums[2], sums[3]);
}
ENLIST(tile_product);

template <int COUNT> static __device__ void put(uint32_t *output, const uint32_t (&results)[COUNT]) {
    memcpy(output + COUNT * place_in_grid(), results, sizeof results);
}

static __global__ void shuffles(uint32_t *output, const uint32_t *input, int width) {
    uint32_t own = input[threadIdx.x];
    put(output,
        {__shfl_sync(~0u, own, own % 64, width), __shfl_xor_sync(~0u, own, 9, width),
         __shfl_up_sync(~0u, own, 3, width), __shfl_down_sync(~0u, own, 3, width),
         uint32_t(__shfl_xor_sync(~0u, uint64_t(own) << 32, 1) >> 32), uint32_t(__shfl_xor_sync(~0u, double(own), 1))});
}
ENLIST(shuffles);

static __global__ void votes(uint32_t *output, const uint32_t *input, int) {
    int own = input[threadIdx.x];
    put(output, {__ballot_sync(~0u, own), uint32_t(__any_sync(~0u, own)), uint32_t(__all_sync(~0u, own)),
                 uint32_t(__syncthreads_or(own))});
}
ENLIST(votes);

static __global__ void atomics(uint32_t *output, const uint32_t *input, int) {
    uint32_t own = input[place_in_grid()];
    auto *integers = reinterpret_cast<int *>(output);
    atomicAdd(reinterpret_cast<unsigned long long *>(output), own);
    atomicAdd(integers + 2, own);
    atomicMax(integers + 3, own);
    atomicMax(output + 4, own);
    atomicAdd(output + 5, atomicCAS(integers + 6, 0, place_in_grid() + 1) == 0);
    atomicAdd(output + 7, atomicExch(integers + 8, own));
}
ENLIST(atomics);

static __global__ void integers(uint32_t *output, const uint32_t *input, int) {
    const int *own = reinterpret_cast<const int *>(input) + 3 * place_in_grid();
    int a = own[0], b = own[1], c = own[2];
    int results[] = {
        __dp4a(a, b, c), __dp2a_lo(a, b, c), __dp2a_hi(a, b, c), int(__byte_perm(a, b, c)), __popc(a), __clz(a),
        __ffs(a)};
    memcpy(output + 7 * place_in_grid(), results, sizeof results);
}
ENLIST(integers);

static __global__ void conversions(uint32_t *output, const uint32_t *input, int) {
    uint32_t bits = input[place_in_grid()];
    float value = __uint_as_float(bits);
    put(output, {to_tf32(value), to_halves(value, 1), uint32_t(__float2int_rn(value))});
}
ENLIST(conversions);

static __global__ void halves(uint32_t *output, const uint32_t *input, int) {
    uint32_t a = input[2 * place_in_grid()], b = input[2 * place_in_grid() + 1];
    put(output, {__float_as_uint(from_half(a)), larger_halves(a, b)});
}
ENLIST(halves);

static __global__ void half_products(uint32_t *output, const uint32_t *input, int) {
    const uint32_t *own = input + 3 * place_in_grid();
    put(output, {multiply_add_halves(own[0], own[1], own[2])});
}
ENLIST(half_products);

static __device__ const uint32_t squares[] = {0, 1, 4, 9, 16, 25, 36, 49};

static __global__ void look_up(uint32_t *output, const uint32_t *input, int) {
    output[threadIdx.x] = squares[input[threadIdx.x]];
}
ENLIST(look_up);
