// A block as the team of sample/team.h, and the passes of sample/selection.h for it.
#pragma once

#include <float.h>

#include "cuda/kernels/common.cuh"

#define TEAMED __device__

DEVICE int team_size() { return thread_count(); }
DEVICE int team_rank() { return thread_number(); }
DEVICE void team_wait() { __syncthreads(); }

static __device__ __noinline__ int64_t team_sum(int64_t own) { return across_block(own, Add()); }
DEVICE double team_sum_reals(double own) { return across_block(own, Add()); }

static __device__ __noinline__ int64_t team_sum_before(int64_t own) {
    int64_t *of_warps = reinterpret_cast<int64_t *>(shared_memory()), through = own;
    for (int distance = 1; distance < WARP; distance *= 2)
        if (int64_t lower = __shfl_up_sync(ALL_LANES, through, distance); lane_number() >= distance)
            through += lower;
    __syncthreads();
    if (lane_number() == WARP - 1)
        of_warps[warp_number()] = through;
    __syncthreads();
    for (int warp = 0; warp < warp_number(); warp++)
        through += of_warps[warp];
    return through - own;
}

DEVICE void team_increment(int32_t *place) { atomicAdd(place, 1); }
DEVICE void team_raise(int32_t *place, int32_t value) { atomicMax(place, value); }
DEVICE int32_t team_exchange(int32_t *place, int32_t value) { return atomicExch(place, value); }

#include "sample/selection.h"

// Writes `entry(index)` for each index that `is_taken`, in order. A warp has a run of them, which it counts first.
template <typename Test, typename Entry>
DEVICE int32_t take_in_order(int32_t count, int32_t *taken, Test is_taken, Entry entry) {
    int32_t run = round_up(divide_up(count, warp_count()), WARP), first = warp_number() * run, own = 0;
    int32_t end = min(first + run, count);
    __syncthreads();
#pragma unroll 8
    for (int32_t index = first + lane_number(); index < end; index += WARP)
        own += is_taken(index);
    int32_t total = team_sum(own), place = __shfl_sync(ALL_LANES, int32_t(team_sum_before(own)), 0);
    // A lane that counted nothing need not look again.
#pragma unroll 4
    for (int32_t start = first; start < end; start += WARP) {
        int32_t index = start + lane_number();
        bool takes = own && index < end && is_taken(index);
        unsigned takers = __ballot_sync(ALL_LANES, takes);
        if (takes)
            taken[place + __popc(takers & ((1u << lane_number()) - 1))] = entry(index);
        place += __popc(takers);
    }
    __syncthreads();
    return total;
}

// An integer that is higher for a better key, and the same for both zeros.
DEVICE uint32_t merit_of(float key) {
    uint32_t bits = __float_as_uint(key + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The highest floor of `bits` bits at which the team's `amount(floor)` reaches `wanted`, or 0.
template <typename Amount> DEVICE uint64_t highest_floor(int bits, int64_t wanted, Amount amount) {
    uint64_t floor = 0;
    for (uint64_t bit = uint64_t(1) << (bits - 1); bit; bit /= 2)
        floor |= team_sum(amount(floor | bit)) >= wanted ? bit : 0;
    return floor;
}

struct selection {
    static __device__ __noinline__ float peak(const float *keys, int32_t count) {
        float own = -INFINITY;
        bool has_nan = false;
        __syncthreads();
#pragma unroll 8
        IN_PARALLEL(index, count) {
            own = fmaxf(own, keys[index]);
            has_nan |= keys[index] != keys[index];
        }
        own = across_block(own, Larger());
        return __syncthreads_or(has_nan) ? NAN : own;
    }

    static __device__ __noinline__ void weigh(const float *logits, int32_t count, float peak, float *weights) {
        TOGETHER(index, count) {
            float x = fmaxf(logits[index] - peak, LOWEST_LOG_WEIGHT) * float(M_LOG2E), power = rintf(x);
            weights[index] = POWER_OF_TWO(x - power) * __int_as_float((int(power) + 127 + WEIGHT_BITS) << 23);
        }
    }

    static __device__ __noinline__ int32_t above(const float *keys, int32_t count, float floor, int32_t *indices) {
        return take_in_order(
            count, indices, [&](int32_t index) { return keys[index] >= floor; }, [](int32_t index) { return index; });
    }

    // The `wanted` best entries are no worse than as many of the threads' own peaks.
    static __device__ int32_t shortlist(const float *keys, int32_t count, int64_t wanted, int32_t *indices) {
        float own = -FLT_MAX;
        TOGETHER(index, count) { own = fmaxf(own, keys[index]); }
        uint64_t floor = highest_floor(32, wanted, [&](uint64_t least) { return merit_of(own) >= least; });
        return above(keys, count, -across_block(merit_of(own) >= floor ? -own : -INFINITY, Larger()), indices);
    }

    // A binary search, over each entry's merit followed by its place in reverse, so that no two are equal.
    static __device__ __noinline__ int32_t best(const float *keys, const float *weights, int32_t count, int64_t wanted,
                                                int32_t *indices, int32_t *listed) {
        bool is_few = !weights && wanted <= team_size() && count > team_size();
        count = is_few ? shortlist(keys, count, wanted, listed) : above(keys, count, -FLT_MAX, listed);
        int place_bits = 32 - __clz(count);
        auto standing = [&](int32_t at) {
            return uint64_t(merit_of(keys[listed[at]])) << place_bits | uint32_t(count - at);
        };
        uint64_t floor = highest_floor(32 + place_bits, wanted, [&](uint64_t least) {
            int64_t amount = 0;
#pragma unroll 4
            IN_PARALLEL(at, count) {
                amount += standing(at) < least ? 0 : weights ? amount_of(weights[listed[at]]) : 1;
            }
            return amount;
        });
        return take_in_order(
            count, indices, [&](int32_t at) { return standing(at) >= floor; }, [&](int32_t at) { return listed[at]; });
    }
};
