// CUDA's built-in device functions.
#pragma once

#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#include "emulator/meeting.h"

#pragma GCC visibility push(hidden)
namespace emulator {

[[noreturn]] void refuse_mask(unsigned mask);
void check_atomic(const void *address);

__forceinline__ uint32_t vote(const Collective &collective, unsigned mask, bool own, Site site) {
    if (mask != ~0u)
        refuse_mask(mask);
    Vote meeting{{&collective, site}, own, 0};
    meet(&meeting);
    return meeting.result;
}

// `source` counts from the start of the lane's group of `width` lanes.
template <class T> __forceinline__ T shuffle(unsigned mask, T value, unsigned source, unsigned width, Site site) {
    static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8), "CUDA has no such shuffle");
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    if (mask != ~0u)
        refuse_mask(mask);
    Shuffle meeting{
        {&warp_shuffle, site}, ((threadIdx.x & -width) + source) % warpSize, __builtin_bit_cast(Bits, value), 0};
    meet(&meeting);
    return __builtin_bit_cast(T, Bits(meeting.result));
}

template <class T> T exchange(T *address, T value) {
    check_atomic(address);
    T old = *address;
    *address = value;
    return old;
}

} // namespace emulator
#pragma GCC visibility pop

__forceinline__ void __syncthreads(emulator::Site site = {}) {
    emulator::vote(emulator::block_barrier, ~0u, false, site);
}

__forceinline__ int __syncthreads_or(int predicate, emulator::Site site = {}) {
    return emulator::vote(emulator::block_vote, ~0u, predicate, site);
}

__forceinline__ void __syncwarp(unsigned mask = ~0u, emulator::Site site = {}) {
    emulator::vote(emulator::warp_barrier, mask, false, site);
}

__forceinline__ unsigned __ballot_sync(unsigned mask, int predicate, emulator::Site site = {}) {
    return emulator::vote(emulator::warp_vote, mask, predicate, site);
}

__forceinline__ int __any_sync(unsigned mask, int predicate, emulator::Site site = {}) {
    return __ballot_sync(mask, predicate, site) != 0;
}

__forceinline__ int __all_sync(unsigned mask, int predicate, emulator::Site site = {}) {
    return __ballot_sync(mask, predicate, site) == mask;
}

template <class T>
__forceinline__ T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize, emulator::Site site = {}) {
    return emulator::shuffle(mask, value, lane & (width - 1), width, site);
}

// A lane can read from an earlier group, but keeps its own value rather than read from a later one.
template <class T>
__forceinline__ T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize, emulator::Site site = {}) {
    unsigned own = threadIdx.x % warpSize, other = (own ^ bits) % warpSize;
    return emulator::shuffle(mask, value, other > (own | (width - 1)) ? own : other, warpSize, site);
}

template <class T>
__forceinline__ T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize,
                                 emulator::Site site = {}) {
    unsigned own = threadIdx.x & (width - 1), step = delta % warpSize;
    return emulator::shuffle(mask, value, own < step ? own : own - step, width, site);
}

template <class T>
__forceinline__ T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize,
                                   emulator::Site site = {}) {
    unsigned own = threadIdx.x & (width - 1), other = own + delta % warpSize;
    return emulator::shuffle(mask, value, other < unsigned(width) ? other : own, width, site);
}

// Threads only give way at meetings, so every access is atomic and ordered already.
inline int atomicAdd(int *to, int value) { return emulator::exchange(to, int(unsigned(*to) + value)); }
inline unsigned atomicAdd(unsigned *to, unsigned value) { return emulator::exchange(to, *to + value); }
inline unsigned long long atomicAdd(unsigned long long *to, unsigned long long value) {
    return emulator::exchange(to, *to + value);
}
inline int atomicMax(int *to, int value) { return emulator::exchange(to, *to > value ? *to : value); }
inline unsigned atomicMax(unsigned *to, unsigned value) { return emulator::exchange(to, *to > value ? *to : value); }
inline int atomicExch(int *to, int value) { return emulator::exchange(to, value); }
inline int atomicCAS(int *to, int expected, int value) { return emulator::exchange(to, *to == expected ? value : *to); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Unlike the instruction `prmt`, this ignores the top bit of each selector.
__forceinline__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    auto pick = [=](int place) { return unsigned(bytes >> 8 * (selectors >> 4 * place & 7) & 0xFF) << 8 * place; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

__forceinline__ int __dp4a(int a, int b, int sum) {
    return unsigned(sum) + int8_t(a) * int8_t(b) + int8_t(a >> 8) * int8_t(b >> 8) + int8_t(a >> 16) * int8_t(b >> 16) +
           (a >> 24) * (b >> 24);
}

__forceinline__ int __dp2a_lo(int shorts, int bytes, int sum) {
    return unsigned(sum) + int16_t(shorts) * int8_t(bytes) + (shorts >> 16) * int8_t(bytes >> 8);
}

__forceinline__ int __dp2a_hi(int shorts, int bytes, int sum) { return __dp2a_lo(shorts, bytes >> 16, sum); }

// CUDA multiplies these as unsigned bytes. They must not be converted quietly to the signed forms.
unsigned __dp4a(unsigned, unsigned, unsigned) = delete;
unsigned __dp2a_lo(unsigned, unsigned, unsigned) = delete;
unsigned __dp2a_hi(unsigned, unsigned, unsigned) = delete;

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

inline int __float2int_rn(float value) {
    return value != value ? 0 : value >= 0x1p31f ? INT_MAX : value <= -0x1p31f ? INT_MIN : int(rintf(value));
}

// As in CUDA, a pair of one width is unsigned if either is, and a pair of two widths is ambiguous.
#define EMULATOR_EXTREMES(Result, A, B)                                                   \
    inline Result min(A a, B b) { return (Result)a < (Result)b ? (Result)a : (Result)b; } \
    inline Result max(A a, B b) { return (Result)a > (Result)b ? (Result)a : (Result)b; }
#define EMULATOR_EXTREMES_OF_WIDTH(T)                     \
    EMULATOR_EXTREMES(T, T, T)                            \
    EMULATOR_EXTREMES(unsigned T, unsigned T, unsigned T) \
    EMULATOR_EXTREMES(unsigned T, T, unsigned T)          \
    EMULATOR_EXTREMES(unsigned T, unsigned T, T)

EMULATOR_EXTREMES_OF_WIDTH(int)
EMULATOR_EXTREMES_OF_WIDTH(long)
EMULATOR_EXTREMES_OF_WIDTH(long long)
#undef EMULATOR_EXTREMES_OF_WIDTH
#undef EMULATOR_EXTREMES

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }

[[noreturn]] inline void __trap() { __builtin_trap(); }
