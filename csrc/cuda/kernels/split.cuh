// Nearly all of a float's precision on tensor cores, as the sum of two narrower numbers.
//
// Tensor cores truncate as they add, so an error would build up in a long sum. Kernels therefore start from zero every
// few products, take the small parts first, and add the outcome to their sums in the ordinary way.
#pragma once

#include "cuda/kernels/common.cuh"

struct Split {
    uint32_t large, small;
};

DEVICE Split split_to_tf32(float value) {
    uint32_t large = to_tf32(value);
    return {large, to_tf32(value - __uint_as_float(large))};
}

// Two floats at once, which must be within the range of halves.
DEVICE Split split_to_halves(float low, float high) {
    uint32_t large = to_halves(low, high);
    return {large, to_halves(low - from_half(large & 0xffff), high - from_half(large >> 16))};
}

DEVICE void add_to(float (&sums)[4], const float (&terms)[4]) {
    UNROLLED
    for (int index = 0; index < 4; index++)
        sums[index] += terms[index];
}
