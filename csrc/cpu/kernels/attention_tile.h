/* The inner loop of both products of attention: a few rows of floats times part of a page. */
#pragma once

#include "cpu/kernels/kernels.h"

enum {
    GROUP = KEY_GROUP, /* columns come in groups of this many: positions of keys, or elements of values */
    GROUP_VECTORS = GROUP / LANES,
    MOST_SUMS = VECTOR_REGISTERS * 3 / 4,
    TILE_ROWS = MOST_SUMS / GROUP_VECTORS < 6 ? MOST_SUMS / GROUP_VECTORS : 6,
};

/* result[row][column] (+)= the sum over steps of left[row][step] * right[step][column], in the order of the steps. */
struct tile_product {
    const float *left;
    int64_t left_stride;
    const char *right;
    int64_t step_stride, group_stride; /* in cells */
    const char *upcoming;              /* to prefetch, or NULL for the next columns of `right`, */
    int upcoming_pace;                 /* this many bytes for each step and group */
    int steps, groups;
    float *result;
    int64_t result_stride;
    bool accumulate;
    const char *scales; /* if it is quantized: those of the whole sheet */
    int first_slot;     /* and where `right` is in that */
};

/* For quantized sheets, in attention_quantized.c. */
void ISA(multiply_codes)(pyllm_type type, bool are_keys, int rows, const struct tile_product *product);

#define EACH_TILE_SUM(row, vector, rows, vectors)      \
    UNROLLED                                           \
    for (int vector = 0; vector < (vectors); vector++) \
        UNROLLED                                       \
    for (int row = 0; row < (rows); row++)

INLINE void find_rows(int rows, const struct tile_product *product, const float *left[TILE_ROWS]) {
    UNROLLED
    for (int row = 0; row < rows; row++) {
        left[row] = product->left + row * product->left_stride;
        __asm__("" : "+r"(left[row])); /* a register each, not a chain of additions in the loop */
    }
}

INLINE void multiply_groups(pyllm_type type, int rows, int groups, const struct tile_product *product,
                            int first_group) {
    const int element = format_of(type).block_bytes, vectors = groups * GROUP_VECTORS;
    const int64_t group_bytes = product->group_stride * element, step_bytes = product->step_stride * element;
    const char *right = product->right + first_group * group_bytes;
    float *result = product->result + first_group * GROUP;
    reals sums[TILE_ROWS][MOST_SUMS];
    EACH_TILE_SUM(row, vector, rows, vectors) {
        sums[row][vector] =
            product->accumulate ? load(result + row * product->result_stride + vector * LANES) : splat(0);
    }
    const float *left[TILE_ROWS];
    find_rows(rows, product, left);
    /* Prefetching in the order of the addresses, not of the reads, lets the hardware's prefetcher join in. */
    const int64_t pace = product->upcoming ? groups * product->upcoming_pace : step_bytes;
    const char *upcoming = product->upcoming
                               ? product->upcoming + (int64_t)first_group * product->steps * product->upcoming_pace
                               : right + groups * group_bytes + CACHE_LINE;

    for (int64_t step = 0, steps = product->steps; step < steps; step++, right += step_bytes, upcoming += pace) {
        prefetch_lines(upcoming, groups * GROUP * element);
        /* The shorter side of the tile stays in registers, and the longer passes through one. */
        UNROLLED
        for (int index = 0; index < rows * vectors; index++) {
            int row = rows > vectors ? index / vectors : index % rows,
                vector = rows > vectors ? index % vectors : index / rows;
            const char *source =
                right + vector / GROUP_VECTORS * group_bytes + vector % GROUP_VECTORS * LANES * element;
            reals cached = type == PYLLM_F16 ? load_halves(source) : load((const float *)source);
            sums[row][vector] = multiply_add(splat(left[row][step]), cached, sums[row][vector]);
        }
    }
    EACH_TILE_SUM(row, vector, rows, vectors) {
        store(result + row * product->result_stride + vector * LANES, sums[row][vector]);
    }
}

/* Fewer rows take more columns at once, to keep enough additions in flight. */
INLINE int widest_groups(int rows) {
    const int fitting = MOST_SUMS / (rows * GROUP_VECTORS);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

INLINE void multiply_rows(pyllm_type type, int rows, const struct tile_product *product) {
    const int widest = widest_groups(rows);
    int group = 0;
    for (; group + widest <= product->groups; group += widest)
        multiply_groups(type, rows, widest, product, group);
    for (; widest > 1 && group < product->groups; group++)
        multiply_groups(type, rows, 1, product, group);
}

INLINE void multiply_typed(pyllm_type type, int rows, const struct tile_product *product) {
    UNROLLED
    for (int constant = 1; constant <= TILE_ROWS; constant++)
        if (rows == constant)
            multiply_rows(type, constant, product);
}

static inline void multiply_tile(pyllm_type type, int rows, const struct tile_product *product) {
    if (type == PYLLM_F16)
        multiply_typed(PYLLM_F16, rows, product);
    else
        multiply_typed(PYLLM_F32, rows, product);
}
