// What most kernels need: launching, reductions, and finding a token's pages.
#pragma once

#include <math.h>

#include "cuda/kernels/kernels.hpp"
#include "cuda/kernels/ptx.cuh"

#define DEVICE __device__ __forceinline__

constexpr unsigned ALL_LANES = 0xffffffff;

// The most that every GPU from sm_80 on can give a block, and the most without asking.
constexpr int MOST_SHARED_BYTES = 99 << 10, USUAL_SHARED_BYTES = 48 << 10;

struct Shape {
    int64_t blocks;
    int threads, shared_bytes = 0, height = 1, depth = 1;
};

template <typename... Parameters, typename... Arguments>
void launch(Target target, Shape shape, void (*kernel)(Parameters...), const Arguments &...arguments) {
    if (shape.blocks > INT32_MAX)
        throw Failure{PYLLM_UNSUPPORTED, "a batch is too large for a GPU's grid; lower batch_size"};
    if (shape.blocks == 0)
        return;
    if (shape.shared_bytes > USUAL_SHARED_BYTES)
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, MOST_SHARED_BYTES),
              "reserve shared memory");
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(shape.blocks, shape.height, shape.depth);
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = target.stream;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

DEVICE int thread_number() { return threadIdx.x; }
DEVICE int thread_count() { return blockDim.x; }
DEVICE int lane_number() { return threadIdx.x % WARP; }
DEVICE int warp_number() { return threadIdx.x / WARP; }
DEVICE int warp_count() { return blockDim.x / WARP; }

// A lane's place in the fragments of a matrix.
DEVICE int fragment_row() { return threadIdx.x % WARP / 4; }
DEVICE int fragment_pair() { return threadIdx.x % 4; }

// Shares a loop among a block's threads.
#define IN_PARALLEL(index, count) for (int index = thread_number(); index < (count); index += thread_count())

struct Add {
    template <typename Number> DEVICE Number operator()(Number a, Number b) const { return a + b; }
};

struct Larger {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE int operator()(int a, int b) const { return max(a, b); }
};

// Combines each aligned run of `lanes`, a power of two, in a fixed order. All of them get the result.
template <typename Number, typename Combine> DEVICE Number across_lanes(Number own, Combine combine, int lanes = WARP) {
    UNROLLED
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        if (distance < lanes)
            own = combine(own, __shfl_xor_sync(ALL_LANES, own, distance));
    return own;
}

// Shared memory starts with this much for reductions, in the kernels that have any.
constexpr int REDUCTION_BYTES = WARP * sizeof(double);

template <typename Number, typename Combine> DEVICE Number across_block(Number own, Combine combine) {
    Number *parts = reinterpret_cast<Number *>(shared_memory());
    own = across_lanes(own, combine);
    __syncthreads();
    if (lane_number() == 0)
        parts[warp_number()] = own;
    __syncthreads();
    own = parts[0];
    for (int warp = 1; warp < warp_count(); warp++)
        own = combine(own, parts[warp]);
    return own;
}

DEVICE const Sequence &sequence_of(const Step &step, int row) { return step.sequences[step.sequence_of[row]]; }

// The tokens from one mark to the next share a state, which only the last of them has to write.
DEVICE bool ends_state(const Step &step, int row) { return step.states[row] != step.states[row + 1]; }

DEVICE char *const *page_table(const Step &step, const Sequence &sequence, const cache_layer &layer) {
    return step.pages + sequence.tables[layer.is_in_source][layer.pool];
}
