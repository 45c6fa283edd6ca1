// Mistakes that the emulator must catch, each with a correct twin.
#include "cuda/kernels/ptx.cuh"
#include "planted.h"

static __device__ uint32_t *shared_words() { return reinterpret_cast<uint32_t *>(shared_memory()); }

template <class T> static __device__ const T *at_byte(const void *start, int offset) {
    return reinterpret_cast<const T *>(static_cast<const char *>(start) + offset);
}

// Without the barrier this is still right whenever lower threads happen to run first.
template <int DISTANCE> static __device__ void read_from_below(uint32_t *output, const uint32_t *input, int is_faulty) {
    shared_words()[threadIdx.x] = input[threadIdx.x];
    if (!is_faulty)
        DISTANCE < 32 ? __syncwarp() : __syncthreads();
    output[threadIdx.x] = shared_words()[threadIdx.x & ~DISTANCE];
}

static __global__ void race_of_warps(uint32_t *output, const uint32_t *input, int is_faulty) {
    read_from_below<32>(output, input, is_faulty);
}
ENLIST(race_of_warps);

static __global__ void race_of_lanes(uint32_t *output, const uint32_t *input, int is_faulty) {
    read_from_below<1>(output, input, is_faulty);
}
ENLIST(race_of_lanes);

static __global__ void race_of_blocks(uint32_t *output, const uint32_t *input, int is_faulty) {
    output[blockIdx.x] = is_faulty && blockIdx.x ? output[0] : input[0];
}
ENLIST(race_of_blocks);

static __global__ void read_byte(uint32_t *output, const uint32_t *input, int offset) {
    *output = *at_byte<uint8_t>(input, offset);
}
ENLIST(read_byte);

static __global__ void write_byte(uint32_t *output, const uint32_t *, int offset) {
    reinterpret_cast<char *>(output)[offset] = 1;
}
ENLIST(write_byte);

static __global__ void copy_bytes(uint32_t *output, const uint32_t *input, int count) { memcpy(output, input, count); }
ENLIST(copy_bytes);

static __global__ void clear_bytes(uint32_t *output, const uint32_t *, int count) { memset(output, 0, count); }
ENLIST(clear_bytes);

static __global__ void read_shared_byte(uint32_t *output, const uint32_t *, int offset) {
    output[blockIdx.x] = *at_byte<uint8_t>(shared_memory(), offset);
    shared_memory()[0] = 0;
}
ENLIST(read_shared_byte);

static __global__ void write_shared_byte(uint32_t *, const uint32_t *, int offset) { shared_memory()[offset] = 1; }
ENLIST(write_shared_byte);

static __global__ void read_word(uint32_t *output, const uint32_t *input, int offset) {
    *output = *at_byte<uint32_t>(input, offset);
}
ENLIST(read_word);

static __global__ void read_pair(uint32_t *output, const uint32_t *input, int offset) {
    float2 pair = *at_byte<float2>(input, offset);
    *output = __float_as_uint(pair.x + pair.y);
}
ENLIST(read_pair);

static __global__ void write_shared_vector(uint32_t *, const uint32_t *, int offset) {
    *reinterpret_cast<uint4 *>(shared_memory() + offset) = make_uint4(1, 2, 3, 4);
}
ENLIST(write_shared_vector);

static __global__ void copy_async_from(uint32_t *, const uint32_t *input, int offset) {
    copy_async<16>(shared_memory(), at_byte<char>(input, offset));
}
ENLIST(copy_async_from);

static __global__ void copy_async_to(uint32_t *, const uint32_t *input, int offset) {
    copy_async<8>(shared_memory() + offset, input);
}
ENLIST(copy_async_to);

static __global__ void copy_async_to_global(uint32_t *output, const uint32_t *input, int is_faulty) {
    copy_async<16>(is_faulty ? output : shared_words(), input);
}
ENLIST(copy_async_to_global);

static __global__ void copy_async_from_shared(uint32_t *, const uint32_t *input, int is_faulty) {
    copy_async<16>(shared_words(), is_faulty ? shared_words() + 4 : input);
}
ENLIST(copy_async_from_shared);

// Two committed groups and a copy that is in none, over words that were 7. The second group is not present.
static __global__ void wait_for_groups(uint32_t *output, const uint32_t *input, int pending) {
    for (int word = 0; word < 8; word++)
        shared_words()[word] = 7;
    copy_async<16>(shared_words(), input);
    commit_copies();
    copy_async<8>(shared_words() + 4, nullptr, false);
    commit_copies();
    copy_async<8>(shared_words() + 6, input);
    pending == 0 ? wait_for_copies<0>() : pending == 1 ? wait_for_copies<1>() : wait_for_copies<2>();
    __syncthreads();
    for (int word = 0; word < 8; word++)
        output[word] = shared_words()[word];
}
ENLIST(wait_for_groups);

static __global__ void load_matrices_at(uint32_t *, const uint32_t *, int offset) {
    uint32_t fragments[4];
    load_matrices(fragments, shared_memory() + (threadIdx.x == 5 ? offset : 0));
}
ENLIST(load_matrices_at);

static __global__ void load_global_matrices(uint32_t *, const uint32_t *input, int is_faulty) {
    uint32_t fragments[4];
    load_matrices(fragments, is_faulty ? input : shared_words());
}
ENLIST(load_global_matrices);

static __global__ void shuffle_without_a_lane(uint32_t *output, const uint32_t *, int is_faulty) {
    if (!is_faulty || threadIdx.x != 7)
        *output = __shfl_sync(~0u, threadIdx.x, 0);
}
ENLIST(shuffle_without_a_lane);

static __global__ void barrier_without_a_warp(uint32_t *, const uint32_t *, int is_faulty) {
    if (!is_faulty || threadIdx.x < 32)
        __syncthreads();
}
ENLIST(barrier_without_a_warp);

static __global__ void two_barriers(uint32_t *, const uint32_t *, int is_faulty) {
    if (is_faulty && threadIdx.x < 32)
        __syncthreads();
    else
        __syncthreads();
}
ENLIST(two_barriers);

static __global__ void partial_mask(uint32_t *, const uint32_t *, int is_faulty) {
    __syncwarp(is_faulty ? 0xFFFF : ~0u);
}
ENLIST(partial_mask);

static __global__ void local_atomic(uint32_t *output, const uint32_t *, int is_faulty) {
    uint32_t local = 0;
    atomicAdd(is_faulty ? &local : output, 1);
}
ENLIST(local_atomic);

static __global__ void trap(uint32_t *, const uint32_t *, int is_faulty) {
    if (is_faulty && blockIdx.x == 1 && threadIdx.x == 33)
        __trap();
}
ENLIST(trap);

static __device__ uint32_t descend(const volatile uint32_t *above, int depth) {
    volatile uint32_t frame[64] = {*above};
    return depth ? descend(frame, depth - 1) + frame[0] : 0;
}

static __global__ void recurse(uint32_t *output, const uint32_t *input, int is_faulty) {
    *output = descend(input, is_faulty ? 1 << 20 : 2);
}
ENLIST(recurse);

template <int WARPS>
static __global__ void __launch_bounds__(32 * WARPS, 2) bounded(uint32_t *, const uint32_t *, int) {}
static const Kernel three_warps_at_most = bounded<3>;
ENLIST(three_warps_at_most);
static const Kernel any_warps = bounded<32>;
ENLIST(any_warps);
