/* The products of attention_tile.h for a quantized sheet. A code times its scale is exact, so the bits are those that
 * an F32 cache of the same numbers would give. */
#include "cpu/kernels/attention_tile.h"
#include "cpu/kernels/sheets.h"

/* Bytes for each step and group, scales included. */
INLINE int pace_of(pyllm_type type) { return stored_bytes(type, 0, 1) * GROUP / CACHE_BLOCK; }

INLINE void add_step(int rows, int vector, reals cached, const float *left[TILE_ROWS], int64_t step,
                     reals sums[TILE_ROWS][MOST_SUMS]) {
    UNROLLED
    for (int row = 0; row < rows; row++)
        sums[row][vector] = multiply_add(splat(left[row][step]), cached, sums[row][vector]);
}

INLINE void add_key_run(pyllm_type type, int rows, int groups, const struct tile_product *product, const char *cells,
                        int start, bool is_second_half, const reals *scales, const char *upcoming,
                        reals sums[TILE_ROWS][MOST_SUMS]) {
    const float *left[TILE_ROWS];
    find_rows(rows, product, left);
    const int64_t stride = product->group_stride, pace = groups * product->upcoming_pace;
    upcoming += start * pace;
    for (int64_t step = start, end = smaller(start + block_cells(type), product->steps); step < end;
         step++, cells += GROUP, upcoming += pace) {
        __asm__("" : "+r"(cells)); /* one pointer, not one for each group */
        prefetch_lines(upcoming, groups * pace_of(type));
        UNROLLED
        for (int vector = 0; vector < groups * GROUP_VECTORS; vector++) {
            const char *own = cells + vector / GROUP_VECTORS * stride + vector % GROUP_VECTORS * LANES;
            add_step(rows, vector, load_codes(type, own, is_second_half) * scales[vector], left, step, sums);
        }
    }
}

/* A lane is a position, so its scale lasts for a block of steps. */
INLINE void add_keys(pyllm_type type, int rows, int groups, const struct tile_product *product, int first_group,
                     const char *upcoming, reals sums[TILE_ROWS][MOST_SUMS]) {
    for (int start = 0; start < product->steps; start += CACHE_BLOCK) {
        int block = start / CACHE_BLOCK;
        const char *cells = product->right + first_group * product->group_stride + block * block_cells(type) * GROUP;
        reals scales[MOST_SUMS];
        UNROLLED
        for (int vector = 0; vector < groups * GROUP_VECTORS; vector++)
            scales[vector] = load_halves(product->scales + 2 * (block * PAGE_TOKENS + product->first_slot +
                                                                first_group * GROUP + vector * LANES));
        add_key_run(type, rows, groups, product, cells, start, false, scales, upcoming, sums);
        if (type == PYLLM_Q4_0)
            add_key_run(type, rows, groups, product, cells, start + CACHE_BLOCK / 2, true, scales, upcoming, sums);
    }
}

/* A step is a position, so it has one scale for each two groups. Several groups start with a whole block. */
INLINE void add_values(pyllm_type type, int rows, int groups, const struct tile_product *product, int first_group,
                       const char *upcoming, reals sums[TILE_ROWS][MOST_SUMS]) {
    float scales[2 * PAGE_TOKENS];
    UNROLLED
    for (int block = 0; block < (groups + 1) / 2; block++)
        for (int slot = 0; slot < PAGE_TOKENS; slot += LANES)
            store(scales + block * PAGE_TOKENS + slot,
                  load_halves(product->scales + 2 * ((first_group / 2 + block) * PAGE_TOKENS + slot)));
    const float *left[TILE_ROWS], *first_scale = scales + product->first_slot;
    find_rows(rows, product, left);
    const char *cells = product->right + (type == PYLLM_Q4_0 ? first_group / 2 : first_group) * GROUP;
    const int64_t stride = product->step_stride, pace = groups * product->upcoming_pace;
    for (int64_t step = 0, steps = product->steps; step < steps; step++, cells += stride, upcoming += pace) {
        prefetch_lines(upcoming, groups * pace_of(type));
        UNROLLED
        for (int vector = 0; vector < groups * GROUP_VECTORS; vector++) {
            int group = vector / GROUP_VECTORS;
            const char *own = cells + (type == PYLLM_Q4_0 ? group / 2 : group) * GROUP + vector % GROUP_VECTORS * LANES;
            reals codes = load_codes(type, own, (groups > 1 ? group : first_group) % 2);
            add_step(rows, vector, codes * first_scale[group / 2 * PAGE_TOKENS + step], left, step, sums);
        }
    }
}

INLINE void multiply_coded_groups(pyllm_type type, bool are_keys, int rows, int groups,
                                  const struct tile_product *product, int first_group) {
    const int vectors = groups * GROUP_VECTORS;
    float *result = product->result + first_group * GROUP;
    reals sums[TILE_ROWS][MOST_SUMS];
    EACH_TILE_SUM(row, vector, rows, vectors) {
        sums[row][vector] =
            product->accumulate ? load(result + row * product->result_stride + vector * LANES) : splat(0);
    }
    const char *upcoming = product->upcoming ?: product->right;
    upcoming += (int64_t)first_group * product->steps * product->upcoming_pace;
    if (are_keys)
        add_keys(type, rows, groups, product, first_group, upcoming, sums);
    else
        add_values(type, rows, groups, product, first_group, upcoming, sums);
    EACH_TILE_SUM(row, vector, rows, vectors) {
        store(result + row * product->result_stride + vector * LANES, sums[row][vector]);
    }
}

INLINE void multiply_coded_rows(pyllm_type type, bool are_keys, int rows, const struct tile_product *product) {
    UNROLLED
    for (int constant = 1; constant <= TILE_ROWS; constant++) {
        if (rows != constant)
            continue;
        const int widest = widest_groups(constant);
        int group = 0;
        for (; group + widest <= product->groups; group += widest)
            multiply_coded_groups(type, are_keys, constant, widest, product, group);
        for (; widest > 1 && group < product->groups; group++)
            multiply_coded_groups(type, are_keys, constant, 1, product, group);
    }
}

void ISA(multiply_codes)(pyllm_type type, bool are_keys, int rows, const struct tile_product *product) {
    if (type == PYLLM_Q8_0)
        are_keys ? multiply_coded_rows(PYLLM_Q8_0, true, rows, product)
                 : multiply_coded_rows(PYLLM_Q8_0, false, rows, product);
    else
        are_keys ? multiply_coded_rows(PYLLM_Q4_0, true, rows, product)
                 : multiply_coded_rows(PYLLM_Q4_0, false, rows, product);
}
