/* Arithmetic and compiler hints that every layer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* For templates: functions whose constant arguments must fold away. Under a sanitizer every copy would have checks of
 * its own, which take minutes to compile. */
#ifdef __CUDACC__
#define INLINE static __host__ __device__ __forceinline__
#elif defined(SANITIZED)
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#ifdef __CUDA_ARCH__
#define TABLE static __device__ const
#else
#define TABLE static const
#endif
#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#elif defined(SANITIZED)
#define UNROLLED
#elif defined(__clang__) /* given a count, it would unroll templates before their bounds are known */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 64")
#endif
#ifdef __CUDACC__
#define ROLLED _Pragma("unroll 1")
#else
#define ROLLED _Pragma("GCC unroll 1")
#endif
#define UNUSED __attribute__((unused))

enum { CACHE_LINE = 64 };

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
INLINE int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }
