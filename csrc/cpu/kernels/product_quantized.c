/* Products with quantized weights, written once for every format in the terms of quant/format.h.
 *
 * Within a block the sums are exact integers. Blocks then fold into a float in order. */
#include "cpu/kernels/product.h"

/* One vector's worth of the rows of a block in a panel. */
typedef struct {
    const char *lone, *words;
} block_view;

INLINE words block_word(block_view block, int index) { return load_words(block.words + index * 4 * PANEL_HEIGHT); }
INLINE reals block_half(block_view block) { return load_halves(block.lone); }
INLINE words block_byte(block_view block) { return load_bytes(block.lone); }
INLINE reals as_reals(words bits) { return (reals)bits; }

#include "quant/unpack.h"

enum {
    TILE_TOKENS = VECTOR_REGISTERS == 32 ? 6 : 4,
    RUN = 32, /* the columns in one turn of the inner loop */
    MOST_GROUPS = 16,
    NEAR_BYTES = 2 << 10, /* how far ahead large blocks move on from level 2 to level 1 */
};

/* What the products need of a block. Unpacked, it is these fields in this order, each as PANEL_VECTORS vectors. */
enum field { FACTOR, OFFSET, SCALE, MINIMUM_PAIR, CODES, END };

/* Where partial sums have 32 bits, those of a symmetric large block start at minus what the code for zero will add to
 * them. That takes a load in place of a product with the minimums. OFFSET is then that code, negated, as an integer. */
INLINE bool is_centered(pyllm_type type) {
    return dot_capacity(8) > 1 && has_large_blocks(type) && format_of(type).zero;
}

INLINE int field_start(pyllm_type type, enum field field) {
    int scales = has_large_blocks(type) ? block_groups(type) : 0, factors = scales ? 1 : block_groups(type);
    int pairs = is_centered(type) ? 0 : scales / 2;
    return smaller(field, SCALE) * factors + (field > SCALE) * scales + (field > MINIMUM_PAIR) * pairs +
           (field > CODES) * format_of(type).block_size / 4;
}

/* How many quads are summed before their sum is widened or scaled. */
INLINE int chain_length(pyllm_type type) {
    return smaller(smaller(RUN, format_of(type).group_size) / 4, dot_capacity(format_of(type).code_bits));
}

INLINE int group_of(pyllm_type type, int run, int quad) {
    return run * (RUN / format_of(type).group_size) + 4 * quad / format_of(type).group_size;
}

struct block {
    pyllm_type type;
    bool is_unpacked;
    const void *data;
    const words *scales;   /* of a symmetric format, if they are already extracted, as [words, PANEL_VECTORS] */
    const int32_t *starts; /* of a centered one's partial sums, as [tokens, MOST_GROUPS] */
};

INLINE block_view view_of(struct block block, int vector) {
    const char *start = block.data, *first_word = start + format_of(block.type).lone_bytes * PANEL_HEIGHT;
    return (block_view){start + vector * format_of(block.type).lone_bytes * LANES, first_word + vector * sizeof(words)};
}

INLINE words read_field(struct block block, enum field field, int index, int vector) {
    pyllm_type type = block.type;
    if (block.is_unpacked)
        return ((const words *)block.data)[(field_start(type, field) + index) * PANEL_VECTORS + vector];

    block_view view = view_of(block, vector);
    /* Signed bytes hold narrower codes as they are, and 8-bit ones less 128. */
    bool recenter = DOT_TAKES_SIGNED_CODES && format_of(type).code_bits == 8;
    switch (field) {
    case FACTOR: return (words)unpack_factor(type, view, index);
    case OFFSET:
        if (is_centered(type))
            return (words){0} + (128 * recenter - format_of(type).zero);
        return (words)(recenter ? unpack_offset(type, view, index) + 128 * unpack_factor(type, view, index)
                                : unpack_offset(type, view, index));
    case SCALE: {
        words scales =
            block.scales ? block.scales[index / 4 * PANEL_VECTORS + vector] : unpack_scales(type, view, index / 4);
        return dot_scale(scales, index % 4);
    }
    case MINIMUM_PAIR: {
        words minimums =
            block.scales ? block.scales[index / 2 * PANEL_VECTORS + vector] : unpack_minimums(type, view, index / 2);
        return pair_of_bytes(minimums, index % 2 * 2, index % 2 * 2 + 1);
    }
    default: return unpack_codes(type, view, index) ^ EACH_BYTE(recenter ? 0x80 : 0);
    }
}

#define EACH_SUM(token, vector, tokens)            \
    UNROLLED                                       \
    for (int token = 0; token < (tokens); token++) \
        UNROLLED                                   \
    for (int vector = 0; vector < PANEL_VECTORS; vector++)

/* Sums `count` quads of a run, whose activations are at `offset` in each of `x`, into `partials`. If there are
 * `totals`, adds to those at once, which frees the registers. */
INLINE void sum_quads(struct block block, int run, int first_quad, int count, int tokens, const char *const x[],
                      size_t offset, words partials[][PANEL_VECTORS], integers totals[][PANEL_VECTORS]) {
    UNROLLED
    for (int quad = 0; quad < count; quad++) {
        words codes[PANEL_VECTORS];
        EACH_SUM(token, vector, tokens) {
            if (token == 0) {
                codes[vector] = read_field(block, CODES, run * RUN / 4 + first_quad + quad, vector);
                PIN(codes[vector]);
            }
            words *partial = &partials[token][vector];
            if (quad == 0 && is_centered(block.type))
                *partial = splat_word(block.starts + token * MOST_GROUPS + group_of(block.type, run, first_quad));
            *partial = quad || is_centered(block.type)
                           ? dot_continue(*partial, codes[vector], x[token] + offset, first_quad + quad)
                           : dot_start(codes[vector], x[token] + offset, first_quad);
            if (totals && quad == count - 1) {
                totals[token][vector] += dot_widen(*partial);
                PIN(totals[token][vector]);
            } else {
                PIN(*partial);
            }
        }
    }
}

/* One run of a small block, all of whose columns have the same factor. `offset` leads to its activations. */
INLINE void multiply_plain_run(struct block block, int run, int tokens, const char *const x[], size_t offset,
                               reals sums[][PANEL_VECTORS]) {
    integers totals[TILE_TOKENS][PANEL_VECTORS] = {0};
    UNROLLED
    for (int first = 0; first < RUN / 4; first += chain_length(block.type)) {
        words partials[TILE_TOKENS][PANEL_VECTORS];
        sum_quads(block, run, first, chain_length(block.type), tokens, x,
                  offset + offsetof(struct activation_32, codes), partials, totals);
    }
    EACH_SUM(token, vector, tokens) {
        const struct activation_32 *activations = (const void *)(x[token] + offset);
        reals factor = (reals)read_field(block, FACTOR, 0, vector) * activations->factor;
        reals sum = multiply_add(factor, to_reals(totals[token][vector]), sums[token][vector]);
        sums[token][vector] = multiply_add((reals)read_field(block, OFFSET, 0, vector), splat(activations->sum), sum);
    }
}

/* The same for a run of two groups. The activations have no sum for each, so a product with the code for zero makes it.
 */
INLINE void multiply_split_run(struct block block, int run, int tokens, const char *const x[], size_t offset,
                               reals sums[][PANEL_VECTORS]) {
    const words zeros = (words){0} + EACH_BYTE(format_of(block.type).zero);
    UNROLLED
    for (int half = 0; half < 2; half++) {
        words partials[TILE_TOKENS][PANEL_VECTORS], excess;
        sum_quads(block, run, 4 * half, 4, tokens, x, offset + offsetof(struct activation_32, codes), partials, NULL);
        EACH_SUM(token, vector, tokens) {
            const struct activation_32 *activations = (const void *)(x[token] + offset);
            if (vector == 0) {
                excess = dot_start(zeros, (const char *)activations->codes, 4 * half);
                UNROLLED
                for (int quad = 1; quad < 4; quad++)
                    excess = dot_continue(excess, zeros, (const char *)activations->codes, 4 * half + quad);
            }
            reals factor = (reals)read_field(block, FACTOR, 2 * run + half, vector) * activations->factor;
            integers total = dot_widen(partials[token][vector]) - dot_widen(excess);
            sums[token][vector] = multiply_add(factor, to_reals(total), sums[token][vector]);
        }
    }
}

/* One run of a large block. */
INLINE void multiply_run(struct block block, int run, int tokens, const char *const x[], size_t offset,
                         integers totals[][PANEL_VECTORS]) {
    const int chain = chain_length(block.type);
    UNROLLED
    for (int quad = 0; quad < RUN / 4; quad += chain) {
        int group = group_of(block.type, run, quad);
        words partials[TILE_TOKENS][PANEL_VECTORS];
        sum_quads(block, run, quad, chain, tokens, x, offset + offsetof(struct activation_256, codes) + run * RUN,
                  partials, NULL);
        EACH_SUM(token, vector, tokens) {
            totals[token][vector] =
                dot_finish(totals[token][vector], partials[token][vector], read_field(block, SCALE, group, vector));
            if (!block.is_unpacked || is_centered(block.type))
                PIN(totals[token][vector]);
        }
    }
}

INLINE const int16_t *group_sums(pyllm_type type, const char *input) {
    const struct activation_256 *activations = (const void *)input;
    return block_groups(type) == 8 ? activations->sums_of_32 : activations->sums_of_16;
}

INLINE void find_starts(struct block block, int tokens, const char *const x[], size_t offset,
                        int32_t (*starts)[TILE_TOKENS * MOST_GROUPS]) {
    UNROLLED
    for (int token = 0; token < tokens; token++) {
        UNROLLED
        for (int group = 0; group < block_groups(block.type); group += LANES) {
            words sums = (words)load_shorts(group_sums(block.type, x[token] + offset) + group);
            store_words(*starts + token * MOST_GROUPS + group, sums * read_field(block, OFFSET, 0, 0));
        }
    }
    __asm__("" : "+m"(*starts)); /* a load can broadcast for nothing, and a shuffle cannot */
}

/* Adds the minimums' share to the `totals` of all of a block's runs, and folds both into the sums. */
INLINE void fold_runs(struct block block, int tokens, const char *const x[], size_t offset,
                      integers totals[][PANEL_VECTORS], reals sums[][PANEL_VECTORS]) {
    EACH_SUM(token, vector, tokens) {
        reals value = (reals)read_field(block, FACTOR, 0, vector) * to_reals(totals[token][vector]);
        if (!is_centered(block.type)) {
            integers minimums = {0};
            UNROLLED
            for (int pair = 0; pair < block_groups(block.type) / 2; pair++)
                minimums = pair_dot(minimums, read_field(block, MINIMUM_PAIR, pair, vector),
                                    splat_word(group_sums(block.type, x[token] + offset) + 2 * pair));
            value = multiply_add((reals)read_field(block, OFFSET, 0, vector), to_reals(minimums), value);
        }
        const struct activation_256 *activations = (const void *)(x[token] + offset);
        sums[token][vector] = multiply_add(value, splat(activations->factor), sums[token][vector]);
    }
}

INLINE void multiply_piece(struct block block, int tokens, const struct piece *piece, const struct product_row *rows,
                           struct lookahead *lookahead) {
    const struct format format = format_of(block.type);
    const int packed_bytes = format.block_bytes * PANEL_HEIGHT, runs = format.block_size / RUN;
    const int unpacked_bytes = field_start(block.type, END) * PANEL_VECTORS * sizeof(words);
    const char *x[TILE_TOKENS];
    reals sums[TILE_TOKENS][PANEL_VECTORS];
    EACH_SUM(token, vector, tokens) {
        x[token] = rows[token].input;
        sums[token][vector] = load_sum(piece, &rows[token], vector);
    }

    size_t offset = piece->input_offset;
    const char *upcoming = piece->upcoming;
    for (int blocks = piece->columns / format.block_size; blocks > 0; blocks--) {
        if (!has_large_blocks(block.type)) {
            if (!block.is_unpacked)
                prefetch_lines(upcoming, packed_bytes);
            UNROLLED
            for (int run = 0; run < runs; run++, offset += sizeof(struct activation_32)) {
                if (block.is_unpacked)
                    advance(lookahead);
                if (format.group_size < RUN)
                    multiply_split_run(block, run, tokens, x, offset, sums);
                else
                    multiply_plain_run(block, run, tokens, x, offset, sums);
            }
        } else {
            words scales[4 * PANEL_VECTORS];
            integers totals[TILE_TOKENS][PANEL_VECTORS];
            EACH_SUM(token, vector, tokens) { totals[token][vector] = (integers){0}; }
            int32_t starts[TILE_TOKENS * MOST_GROUPS];
            if (is_centered(block.type)) {
                find_starts(block, tokens, x, offset, &starts);
                block.starts = starts;
            }
            if (block.is_unpacked) {
                ROLLED
                for (int run = 0; run < runs; run++) {
                    advance(lookahead);
                    multiply_run(block, run, tokens, x, offset, totals);
                }
            } else {
                if (block.type == PYLLM_Q3_K || block.type == PYLLM_IQ4_XS) { /* too costly to repeat for each run */
                    EACH_SUM(index, vector, block_groups(block.type) / 4) {
                        scales[index * PANEL_VECTORS + vector] =
                            unpack_scales(block.type, view_of(block, vector), index);
                    }
                    block.scales = scales;
                }
                /* Unpacking needs constant positions. */
                UNROLLED
                for (int run = 0; run < runs; run++) {
                    __asm__ volatile(""
                                     : "+r"(block.data)); /* words that runs share are cheaper to load than to spill */
                    prefetch_lines(upcoming + run * packed_bytes / runs, packed_bytes / runs);
                    prefetch_near((const char *)block.data + NEAR_BYTES + run * packed_bytes / runs,
                                  packed_bytes / runs);
                    multiply_run(block, run, tokens, x, offset, totals);
                }
            }
            fold_runs(block, tokens, x, offset, totals, sums);
            offset += sizeof(struct activation_256);
        }
        block.data = (const char *)block.data + (block.is_unpacked ? unpacked_bytes : packed_bytes);
        upcoming += packed_bytes;
    }
    EACH_SUM(token, vector, tokens) { store_sum(piece, &rows[token], vector, sums[token][vector]); }
}

INLINE void unpack_field(struct block block, enum field field, words *restrict unpacked) {
    const int start = field_start(block.type, field), count = field_start(block.type, field + 1) - start;
    EACH_SUM(index, vector, count) {
        unpacked[(start + index) * PANEL_VECTORS + vector] = read_field(block, field, index, vector);
    }
}

/* Look-ups load their indices lane by lane, which would stall right after a store, so all of those are written first.
 * The loops stay rolled, or they would not fit the cache of instructions. */
INLINE void unpack_entries(struct block block, words *restrict codes) {
    enum { RUNS = LARGEST_BLOCK / RUN, OCTETS = RUN / 8 };
    const int count = octet_entries(block.type);
    words indices[RUNS][PANEL_VECTORS][2 * OCTETS];
    ROLLED
    for (unsigned run = 0; run < RUNS; run++)
        EACH_SUM(place, vector, count * OCTETS) {
            indices[run][vector][place] = entry_index(block.type, view_of(block, vector), run, place);
        }
    ROLLED
    for (unsigned run = 0; run < RUNS; run++, codes += 2 * OCTETS * PANEL_VECTORS) {
        EACH_SUM(place, vector, OCTETS) {
            words octet = octet_magnitudes(block.type, &indices[run][vector][count * place]) |
                          octet_signs(block.type, view_of(block, vector), run, place);
            codes[2 * place * PANEL_VECTORS + vector] = octet_codes(block.type, octet, 0);
            codes[(2 * place + 1) * PANEL_VECTORS + vector] = octet_codes(block.type, octet, 1);
        }
    }
}

INLINE void unpack(pyllm_type type, const char *restrict panel, int columns, words *restrict unpacked) {
    for (int blocks = columns / format_of(type).block_size; blocks > 0; blocks--) {
        struct block block = {.type = type, .data = panel};
        unpack_field(block, FACTOR, unpacked);
        unpack_field(block, OFFSET, unpacked);
        unpack_field(block, SCALE, unpacked);
        unpack_field(block, MINIMUM_PAIR, unpacked);
        if (has_codebook(type))
            unpack_entries(block, unpacked + field_start(type, CODES) * PANEL_VECTORS);
        else
            unpack_field(block, CODES, unpacked);
        panel += format_of(type).block_bytes * PANEL_HEIGHT;
        unpacked += field_start(type, END) * PANEL_VECTORS;
    }
}

INLINE void multiply_many(pyllm_type type, const words *unpacked, const struct piece *piece,
                          const struct product_row *rows, int count, struct lookahead lookahead) {
#define TILE(tokens) \
    multiply_piece((struct block){.type = type, .is_unpacked = true, .data = unpacked}, tokens, piece, rows, &lookahead)
    EACH_TILE(rows, count, TILE_TOKENS, TILE);
}

/* Many formats look the same once they are unpacked, and use the first one's kernel for that. */
INLINE pyllm_type first_alike(pyllm_type type) {
#define RETURN_IF_ALIKE(TYPE)                                                                                   \
    if (format_of(TYPE).block_size == format_of(type).block_size && block_groups(TYPE) == block_groups(type) && \
        chain_length(TYPE) == chain_length(type) && is_centered(TYPE) == is_centered(type))                     \
        return TYPE;
    QUANTIZED_TYPES(RETURN_IF_ALIKE)
    return type;
}

#define DEFINE_KERNELS(TYPE)                                                                                  \
    static void one_##TYPE(const char *panel, const struct piece *piece, const struct product_row *row) {     \
        if (!has_codebook(TYPE))                                                                              \
            multiply_piece((struct block){.type = TYPE, .data = panel}, 1, piece, row, NULL);                 \
    }                                                                                                         \
    static void unpack_##TYPE(const char *restrict panel, int columns, words *restrict unpacked) {            \
        unpack(TYPE, panel, columns, unpacked);                                                               \
    }                                                                                                         \
    static void many_##TYPE(const words *unpacked, const struct piece *piece, const struct product_row *rows, \
                            int count, struct lookahead lookahead) {                                          \
        if (first_alike(TYPE) == TYPE)                                                                        \
            multiply_many(TYPE, unpacked, piece, rows, count, lookahead);                                     \
        else                                                                                                  \
            kernels_of[first_alike(TYPE)].multiply_many(unpacked, piece, rows, count, lookahead);             \
    }
static const struct product_kernels kernels_of[PYLLM_A8_32];
QUANTIZED_TYPES(DEFINE_KERNELS)

#define LIST_KERNELS(TYPE) \
    [TYPE] = {PIECE_BYTES / PANEL_HEIGHT, RUN, TILE_TOKENS, one_##TYPE, unpack_##TYPE, many_##TYPE},
static const struct product_kernels kernels_of[PYLLM_A8_32] = {QUANTIZED_TYPES(LIST_KERNELS)};

struct product_kernels ISA(quantized_products)(pyllm_type type) {
    struct product_kernels kernels = kernels_of[type];
    if (has_codebook(type))
        kernels.multiply_one = NULL;
    return kernels;
}
