/* The memory that one row is sampled in: the arrays of `struct candidates`. */
#pragma once

#include "base/common.h"

enum { LONGEST_REPEAT = 1 << 14 };

INLINE size_t sampling_scratch_bytes(int32_t vocabulary_size) {
    return (5 * (size_t)vocabulary_size + larger(2 * (int64_t)vocabulary_size, LONGEST_REPEAT)) * sizeof(float);
}
