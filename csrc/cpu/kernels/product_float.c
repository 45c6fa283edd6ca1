/* Products with F32, F16 and BF16 weights.
 *
 * A word of 16-bit floats holds an even and an odd column. Within a piece each of those two planes is summed on its
 * own, which gives a single token four independent chains of additions. */
#include "cpu/kernels/product.h"

enum {
    PIECE_COLUMNS = PIECE_BYTES / (PANEL_HEIGHT * sizeof(float)),
    STEP_COLUMNS = 16,
    TILE_TOKENS = VECTOR_REGISTERS == 32 ? 8 : 6, /* as many sums as leave room for the operands, and for pointers */
};

INLINE int plane_count(pyllm_type type) { return type == PYLLM_F32 ? 1 : 2; }

INLINE reals load_weights(pyllm_type type, const char *panel, int word, int vector, int plane) {
    words bits = load_words(panel + (word * PANEL_VECTORS + vector) * sizeof(words));
    switch (type) {
    case PYLLM_F16: return plane ? high_half(bits) : low_half(bits);
    case PYLLM_BF16: return (reals)(plane ? bits & 0xffff0000 : bits << 16);
    default: return (reals)bits;
    }
}

/* Adds the products of one word of every row. F16 takes no shuffles if its planes stay in neighbouring lanes, and the
 * sums are then in that order too. */
INLINE void multiply_word(pyllm_type type, const char *panel, int word, const float *x, reals sums[2][PANEL_VECTORS]) {
    UNROLLED
    for (int plane = 0; plane < plane_count(type); plane++) {
        UNROLLED
        for (int vector = 0; vector < PANEL_VECTORS; vector++) {
            const char *halves = panel + ((word * 2 + plane) * PANEL_VECTORS + vector) * 2 * LANES;
            reals weights = type == PYLLM_F16 ? load_halves(halves) : load_weights(type, panel, word, vector, plane);
            reals activations = type == PYLLM_F16 ? splat_pair(x) : splat(x[plane]);
            sums[plane][vector] = multiply_add(weights, activations, sums[plane][vector]);
        }
    }
}

INLINE void multiply_one(pyllm_type type, const char *panel, const struct piece *piece, const struct product_row *row) {
    const int planes = plane_count(type), word_bytes = PANEL_VECTORS * sizeof(words);
    const float *x = (const float *)(row->input + piece->input_offset);
    reals sums[2][PANEL_VECTORS] = {0};
    int whole_words = piece->columns / planes;
    for (int word = 0; word < whole_words; word++, x += planes) {
        prefetch_lines(piece->upcoming + word * word_bytes, word_bytes);
        multiply_word(type, panel, word, x, sums);
    }
    if (piece->columns % planes)
        multiply_word(type, panel, whole_words, (float[]){*x, 0}, sums);
    UNROLLED
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        reals even = type == PYLLM_F16 ? alternate_lanes(sums[vector][0], sums[vector][1], 0) : sums[0][vector];
        reals odd = type == PYLLM_F16 ? alternate_lanes(sums[vector][0], sums[vector][1], 1) : sums[1][vector];
        reals sum = load_sum(piece, row, vector) + even;
        store_sum(piece, row, vector, planes == 2 ? sum + odd : sum);
    }
}

/* Gives a pair of vectors of floats for each column. */
INLINE void unpack(pyllm_type type, const char *panel, int columns, words *unpacked) {
    const int planes = plane_count(type);
    for (int word = 0; word < divide_up(columns, planes); word++, unpacked += planes * PANEL_VECTORS) {
        UNROLLED
        for (int vector = 0; vector < PANEL_VECTORS; vector++) {
            reals even = load_weights(type, panel, word, vector, 0), odd = load_weights(type, panel, word, vector, 1);
            unpacked[vector] = (words)even;
            if (planes == 2)
                unpacked[PANEL_VECTORS + vector] = (words)odd;
        }
    }
}

INLINE void multiply_plane(int planes, int plane, int tokens, const words *unpacked, struct piece piece,
                           const struct product_row *rows, struct lookahead *lookahead) {
    reals sums[TILE_TOKENS][PANEL_VECTORS] = {0};
    const float *x[TILE_TOKENS];
    UNROLLED
    for (int token = 0; token < tokens; token++)
        x[token] = (const float *)(rows[token].input + piece.input_offset);

    for (int64_t column = plane; column < piece.columns;) {
        advance(lookahead);
        for (int64_t end = smaller(column + planes * STEP_COLUMNS, piece.columns); column < end; column += planes) {
            UNROLLED
            for (int token = 0; token < tokens; token++) {
                reals activation = splat(x[token][column]);
                UNROLLED
                for (int vector = 0; vector < PANEL_VECTORS; vector++)
                    sums[token][vector] =
                        multiply_add((reals)unpacked[column * PANEL_VECTORS + vector], activation, sums[token][vector]);
            }
        }
    }
    piece.is_first &= plane == 0;
    UNROLLED
    for (int token = 0; token < tokens; token++) {
        UNROLLED
        for (int vector = 0; vector < PANEL_VECTORS; vector++)
            store_sum(&piece, &rows[token], vector, load_sum(&piece, &rows[token], vector) + sums[token][vector]);
    }
}

INLINE void multiply_many(int planes, const words *unpacked, const struct piece *piece, const struct product_row *rows,
                          int count, struct lookahead lookahead) {
#define TILE(tokens)                             \
    for (int plane = 0; plane < planes; plane++) \
    multiply_plane(planes, plane, tokens, unpacked, *piece, rows, &lookahead)
    EACH_TILE(rows, count, TILE_TOKENS, TILE);
}

#define DEFINE_KERNELS(TYPE)                                                                                  \
    static void one_##TYPE(const char *panel, const struct piece *piece, const struct product_row *row) {     \
        multiply_one(TYPE, panel, piece, row);                                                                \
    }                                                                                                         \
    static void unpack_##TYPE(const char *panel, int columns, words *unpacked) {                              \
        unpack(TYPE, panel, columns, unpacked);                                                               \
    }                                                                                                         \
    static void many_##TYPE(const words *unpacked, const struct piece *piece, const struct product_row *rows, \
                            int count, struct lookahead lookahead) {                                          \
        multiply_many(plane_count(TYPE), unpacked, piece, rows, count, lookahead);                            \
    }
DEFINE_KERNELS(PYLLM_F32)
DEFINE_KERNELS(PYLLM_F16)
DEFINE_KERNELS(PYLLM_BF16)

struct product_kernels ISA(float_products)(pyllm_type type) {
#define KERNELS(TYPE) \
    (struct product_kernels) { PIECE_COLUMNS, STEP_COLUMNS, TILE_TOKENS, one_##TYPE, unpack_##TYPE, many_##TYPE }
    return type == PYLLM_F32 ? KERNELS(PYLLM_F32) : type == PYLLM_F16 ? KERNELS(PYLLM_F16) : KERNELS(PYLLM_BF16);
}
