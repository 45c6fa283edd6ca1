// Stands in for csrc/cuda/kernels/ptx.cuh. Each function does what the PTX manual says of the instruction there.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#pragma GCC visibility push(hidden)
namespace emulator {

extern char *const shared_start;

uint32_t shared_offset(const void *pointer);
void start_copy(void *shared, const void *global, unsigned bytes, bool present);
void commit_copies();
void land_copies(unsigned pending_groups);

__forceinline__ void load_matrices(const Collective &collective, uint32_t (&to)[4], const void *row, Site site) {
    MatrixLoad meeting{{&collective, site}, row, {}};
    meet(&meeting);
    to[0] = meeting.result[0], to[1] = meeting.result[1], to[2] = meeting.result[2], to[3] = meeting.result[3];
}

template <class Sum>
__forceinline__ void multiply(const Collective &collective, Sum (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                              uint32_t a3, uint32_t b0, uint32_t b1, Site site) {
    Product<Sum> meeting{{&collective, site}, {a0, a1, a2, a3}, {b0, b1}, {sums[0], sums[1], sums[2], sums[3]}};
    meet(&meeting);
    sums[0] = meeting.sums[0], sums[1] = meeting.sums[1], sums[2] = meeting.sums[2], sums[3] = meeting.sums[3];
}

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

constexpr uint16_t HALF_NAN = 0x7FFF;

inline uint32_t to_half(float value) { return value != value ? HALF_NAN : __builtin_bit_cast(uint16_t, Half(value)); }

inline uint32_t larger_half(uint16_t a, uint16_t b) {
    float x = __builtin_bit_cast(Half, a), y = __builtin_bit_cast(Half, b);
    if (x != x || y != y)
        return x == x ? a : y == y ? b : HALF_NAN;
    return x == y ? a & b : x > y ? a : b; // +0 is larger than -0
}

} // namespace emulator
#pragma GCC visibility pop

inline char *shared_memory() { return emulator::shared_start; }
inline uint32_t shared_address(const void *pointer) { return emulator::shared_offset(pointer); }

// A prefetch never faults, whatever its address.
inline void prefetch(const void *) {}

template <int BYTES> inline void copy_async(void *shared, const void *global, bool present = true) {
    static_assert(BYTES == 8 || BYTES == 16);
    emulator::start_copy(shared, global, BYTES, present);
}

inline void commit_copies() { emulator::commit_copies(); }
template <int PENDING> inline void wait_for_copies() { emulator::land_copies(PENDING); }

__forceinline__ void load_matrices(uint32_t (&to)[4], const void *shared, emulator::Site site = {}) {
    emulator::load_matrices(emulator::matrix_load, to, shared, site);
}

__forceinline__ void load_matrices_transposed(uint32_t (&to)[4], const void *shared, emulator::Site site = {}) {
    emulator::load_matrices(emulator::transposed_matrix_load, to, shared, site);
}

__forceinline__ void mma_s8_k32(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                emulator::Site site = {}) {
    emulator::multiply(emulator::product_s8_k32, sums, a[0], a[1], a[2], a[3], b0, b1, site);
}

__forceinline__ void mma_s8_k16(int (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b, emulator::Site site = {}) {
    emulator::multiply(emulator::product_s8_k16, sums, a0, a1, 0, 0, b, 0, site);
}

__forceinline__ void mma_f16_k16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                 emulator::Site site = {}) {
    emulator::multiply(emulator::product_f16_k16, sums, a[0], a[1], a[2], a[3], b0, b1, site);
}

__forceinline__ void mma_tf32_k8(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                 emulator::Site site = {}) {
    emulator::multiply(emulator::product_tf32_k8, sums, a[0], a[1], a[2], a[3], b0, b1, site);
}

// To the nearest, with ties away from zero.
inline uint32_t to_tf32(float value) {
    return (value != value ? 0x7FFFFFFF : __float_as_uint(value) + 0x1000) & ~0x1FFFu;
}

inline uint32_t to_halves(float low, float high) { return emulator::to_half(high) << 16 | emulator::to_half(low); }
inline float from_half(uint16_t bits) { return __builtin_bit_cast(emulator::Half, bits); }

inline uint32_t larger_halves(uint32_t a, uint32_t b) {
    return emulator::larger_half(a >> 16, b >> 16) << 16 | emulator::larger_half(a, b);
}

inline uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
    auto half = [=](int shift) -> uint32_t {
        double exact = double(from_half(a >> shift)) * from_half(b >> shift) + from_half(c >> shift);
        // Nearly always a float holds it, and converting that takes one instruction.
        return exact == float(exact) || exact != exact ? emulator::to_half(exact)
                                                       : __builtin_bit_cast(uint16_t, emulator::Half(exact));
    };
    return half(16) << 16 | half(0);
}
