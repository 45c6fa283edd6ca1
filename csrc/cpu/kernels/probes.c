/* Loops that do nothing but multiply, or nothing but read: the ceilings that kernels are measured against. */
#include "cpu/kernels/kernels.h"

enum { ROUNDS = 1 << 14, CHAINS = 10, STREAMS = 8, PREFETCH_BYTES = 2 << 10 };

static int64_t multiply_floats(void) {
    reals sums[CHAINS] = {0}, operand = splat(1);
    for (int round = 0; round < 8 * ROUNDS; round++) {
        UNROLLED
        for (int chain = 0; chain < CHAINS; chain++) {
            PIN(operand);
            sums[chain] = multiply_add(operand, operand, sums[chain]);
            PIN(sums[chain]);
        }
    }
    return (int64_t)2 * 8 * ROUNDS * CHAINS * LANES;
}

/* Codes of any width, given as many instructions as keep their sums from overflowing, but no loads or scales. */
INLINE int64_t multiply_codes(int bits) {
    static const char activations[32] = {1, 2, 3, 4};
    const int capacity = dot_capacity(bits);
    words sums[CHAINS] = {0}, codes = {0};
    for (int round = 0; round < 2 * ROUNDS; round++) {
        UNROLLED
        for (int turn = 0; turn < 4 * CHAINS; turn++) {
            words *sum = &sums[turn % CHAINS];
            PIN(codes);
            if (capacity > 1)
                *sum = dot_continue(*sum, codes, activations, 0);
            else
                *sum += (words)dot_widen(dot_start(codes, activations, 0));
            PIN(*sum);
        }
    }
    return (int64_t)2 * 8 * ROUNDS * CHAINS * 4 * LANES;
}

int64_t ISA(probe_products)(pyllm_type type) {
    return !is_quantized(type)             ? multiply_floats()
           : format_of(type).code_bits < 8 ? multiply_codes(4)
                                           : multiply_codes(8);
}

/* Some processors read fastest from one stream, and others from several distant ones. */
void ISA(probe_reads)(const char *data, size_t bytes, bool several_streams) {
    size_t length = bytes / (several_streams ? STREAMS : 1) / CACHE_LINE * CACHE_LINE;
    for (size_t offset = 0; offset < length; offset += CACHE_LINE) {
        for (const char *line = data + offset; line + CACHE_LINE <= data + bytes; line += length) {
            prefetch_lines(line + PREFETCH_BYTES, CACHE_LINE);
            words loaded = load_words(line);
            PIN(loaded);
        }
    }
}
