#include "cpu/kernels/fit.h"

#include "quant/levels.h"

INLINE void add_level(struct sums *sums, reals level, reals value, reals weight) {
    reals weighted = weight * level;
    sums->level += weighted;
    sums->square += weighted * level;
    sums->product += weighted * value;
}

INLINE integers look_up(const uint8_t table[16], integers index) {
    return (integers)look_up_bytes(table, (words)index) & 0xff;
}

static struct sums fit_even(const struct search *search, const struct groups *groups, struct line line,
                            struct choices *choices) {
    struct sums sums = {0};
    reals inverse = quotient_or_zero(splat(1), line.scale);
    float lowest = search->recipe.lowest, highest = search->recipe.highest;
    for (int i = 0; i < groups->size; i++) {
        reals level = nearest_within((groups->values[i] - line.shift) * inverse, lowest, highest);
        add_level(&sums, level, groups->values[i], groups->weights[i]);
        if (choices)
            choices->codes[i] = round_to_integers(level) + format_of(search->type).zero;
    }
    return sums;
}

static struct sums fit_uneven(const struct groups *groups, struct line line, struct choices *choices) {
    uint8_t limits[16] = {0}; /* the last code that is nearer to the rank before */
    for (int rank = 1; rank < 16; rank++)
        limits[rank] = (IQ4_CODES[rank - 1] + IQ4_CODES[rank]) / 2;
    struct sums sums = {0};
    reals inverse = quotient_or_zero(splat(1), line.scale);
    for (int i = 0; i < groups->size; i++) {
        integers code = round_to_integers(nearest_within(groups->values[i] * inverse, -128, 127)) + 128, rank = {0};
        UNROLLED
        for (int level = 3; level >= 0; level--)
            rank += (code > look_up(limits, rank + (1 << level))) & 1 << level;
        add_level(&sums, to_reals(look_up(IQ4_CODES, rank) - 128), groups->values[i], groups->weights[i]);
        if (choices)
            choices->codes[i] = rank;
    }
    return sums;
}

/* Signs are free, so only magnitudes are matched. Rounding each gives a point that the codebook may lack, and the best
 * of its neighbours is taken. */
INLINE struct sums fit_entries(pyllm_type type, int size, const struct search *search, const struct groups *groups,
                               struct line line, struct choices *choices) {
    const struct recipe *recipe = &search->recipe;
    const int bits = 16 / size, mask = (1 << bits) - 1;
    const float step = (float)(recipe->highest - recipe->lowest) / (recipe->magnitudes - 1), per_step = 1 / step;
    struct sums sums = {0};
    reals inverse = quotient_or_zero(splat(1), line.scale);
    for (int first = 0; first < groups->size; first += size) {
        const reals *values = groups->values + first, *weights = groups->weights + first;
        reals ranks[8], point = {0}, least = splat(INFINITY);
        UNROLLED
        for (int i = size - 1; i >= 0; i--) {
            ranks[i] = (magnitude_of(values[i]) * inverse - (float)recipe->lowest) * per_step;
            point = point * (float)recipe->magnitudes + nearest_within(ranks[i], 0, recipe->magnitudes - 1);
        }
        integers best = {0}, start = round_to_integers(point) * NEIGHBOURS;
        for (int neighbour = 0; neighbour < NEIGHBOURS; neighbour++) {
            integers entry = (integers)look_up_word(search->neighbours + neighbour, &start);
            reals error = {0};
            UNROLLED
            for (int i = 0; i < size; i++) {
                reals difference = ranks[i] - to_reals(entry >> bits * i & mask);
                error += weights[i] * difference * difference;
            }
            best = (integers)choose(error < least, (reals)entry, (reals)best);
            least = minimum(error, least);
        }
        for (int i = 0; i < size; i++) {
            integers code = look_up(type == PYLLM_IQ2_S ? IQ2_CODES : IQ3_S_CODES, best >> bits * i & mask);
            add_level(&sums, to_reals(code - format_of(type).zero), magnitude_of(values[i]), weights[i]);
            if (choices)
                choices->codes[first + i] = (values[i] < 0) & 1;
        }
        if (choices)
            choices->entries[first / size] = best >> 16;
    }
    return sums;
}

struct sums ISA(fit)(const struct search *search, const struct groups *groups, struct line line,
                     struct choices *choices) {
    switch (search->type) {
    case PYLLM_IQ2_S: return fit_entries(PYLLM_IQ2_S, 8, search, groups, line, choices);
    case PYLLM_IQ3_S: return fit_entries(PYLLM_IQ3_S, 4, search, groups, line, choices);
    case PYLLM_IQ4_NL:
    case PYLLM_IQ4_XS: return fit_uneven(groups, line, choices);
    default: return fit_even(search, groups, line, choices);
    }
}
