// What CUDA adds to C++: qualifiers, vector types and a thread's coordinates.
#pragma once

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// The standard library writes `__attribute__((__noinline__))`, which only an empty definition leaves valid.
#define __noinline__

// C++ cannot attach a number to a function, so this puts that many no-ops before its entry, which a launch counts.
#define __launch_bounds__(...) \
    __attribute__((patchable_function_entry(emulator::whole_warps(__VA_ARGS__), emulator::whole_warps(__VA_ARGS__))))

constexpr int warpSize = 32;

namespace emulator {
constexpr int whole_warps(int threads, int = 0) { return (threads + warpSize - 1) / warpSize * warpSize; }
} // namespace emulator

#define EMULATOR_VECTORS(name, Element)                                    \
    struct alignas(2 * sizeof(Element)) name##2 { Element x, y; };         \
    struct alignas(4 * sizeof(Element)) name##4 { Element x, y, z, w; };   \
    inline name##2 make_##name##2(Element x, Element y) { return {x, y}; } \
    inline name##4 make_##name##4(Element x, Element y, Element z, Element w) { return {x, y, z, w}; }

EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(float, float)
#undef EMULATOR_VECTORS

struct uint3 {
    unsigned x, y, z;
};

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) : x(width), y(height), z(depth) {}
};

// One thread of one kernel runs at a time, so these are plain variables.
#pragma GCC visibility push(hidden)
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
#pragma GCC visibility pop
