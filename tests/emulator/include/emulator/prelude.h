// Comes before every source of kernels.
#pragma once

// The compiler checks no access that it leaves to the C library.
extern "C" {
void *memcpy(void *, const void *, __SIZE_TYPE__) noexcept __asm__("checked_memmove");
void *memmove(void *, const void *, __SIZE_TYPE__) noexcept __asm__("checked_memmove");
void *memset(void *, int, __SIZE_TYPE__) noexcept __asm__("checked_memset");
}

// g++ 12 drops these hints from some loops in templates, with a warning that cannot be turned off.
#include "base/common.h"
#undef UNROLLED
#undef ROLLED
#define UNROLLED
#define ROLLED
