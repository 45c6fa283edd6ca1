/* The inner loops of matmul: one piece of a panel times some tokens.
 *
 * Each lane of a vector sums one output, over the columns in order. That makes the bits the same however tokens and
 * panels are grouped, and needs no sums across lanes. */
#pragma once

#include "cpu/kernels/kernels.h"

/* A token's activations, and the row that its results are added to. */
struct product_row {
    const char *input;
    float *output;
};

/* Where a piece is in its matrix. */
struct piece {
    int columns;
    size_t input_offset;   /* in bytes */
    int64_t output_offset; /* the panel's first row */
    const char *upcoming;  /* as many bytes as the piece has, to prefetch */
    bool is_first;         /* the sums start at zero */
};

/* Memory to fetch, a few lines at a time, while the arithmetic runs. */
struct lookahead {
    const char *next, *end;
    int lines_per_step;
};

struct product_kernels {
    int piece_columns; /* so that an unpacked piece takes about half of the level 1 cache */
    int step_columns;  /* how often `multiply_many` advances its lookahead */
    int tile_tokens;   /* how many tokens it takes together */

    /* For one token, which unpacks as it goes. NULL if that would be no faster. */
    void (*multiply_one)(const char *panel, const struct piece *piece, const struct product_row *row);

    /* For more, which share the cost of unpacking. */
    void (*unpack)(const char *panel, int columns, words *unpacked);
    void (*multiply_many)(const words *unpacked, const struct piece *piece, const struct product_row *rows, int count,
                          struct lookahead lookahead);
};

struct product_kernels ISA(float_products)(pyllm_type type);
struct product_kernels ISA(quantized_products)(pyllm_type type);

enum { PIECE_BYTES = 16 << 10 }; /* of unpacked codes or floats */

INLINE void advance(struct lookahead *lookahead) {
    if (lookahead->next >= lookahead->end)
        return;
    for (int line = 0; line < lookahead->lines_per_step; line++, lookahead->next += CACHE_LINE)
        prefetch_lines(lookahead->next, CACHE_LINE);
}

INLINE reals load_sum(const struct piece *piece, const struct product_row *row, int vector) {
    return piece->is_first ? splat(0) : load(row->output + piece->output_offset + vector * LANES);
}

INLINE void store_sum(const struct piece *piece, const struct product_row *row, int vector, reals sum) {
    store(row->output + piece->output_offset + vector * LANES, sum);
}

/* Runs `tile(tokens)` over `count` rows, with `tokens` a constant no greater than `widest`, and advances `rows`. */
#define EACH_TILE(rows, count, widest, tile)                           \
    do {                                                               \
        for (; count >= (widest); count -= (widest), rows += (widest)) \
            tile(widest);                                              \
        for (; (widest) > 3 && count >= 3; count -= 3, rows += 3)      \
            tile(3);                                                   \
        if (count == 2)                                                \
            tile(2);                                                   \
        else if (count == 1)                                           \
            tile(1);                                                   \
    } while (0)
