/* Encodes blocks with the least weighted squared error that a short search finds.
 *
 * First each group gets the best line of several, each of which is improved by least squares. In large blocks, lines
 * then have to be whole multiples of the block's two floats: the nearest multiples are tried, and the floats fitted
 * anew. */
#include "cpu/kernels/fit.h"
#include "quant/half.h"
#include "quant/pack.h"

enum { MOST_GROUPS = SEARCH_VALUES / 16, MOST_VECTORS = MOST_GROUPS / LANES, REFITS = 2, BLOCK_ROUNDS = 2 };

/* A number for each group. */
union column {
    reals vectors[MOST_VECTORS];
    float at[MOST_GROUPS];
};

struct state {
    const struct search *search;
    int group_count, block_groups;
    bool has_shifts;
    float stored_per_factor;
    struct groups groups[MOST_VECTORS];
    union column wanted_scale, wanted_shift;            /* the best lines */
    union column factor, offset, scale, minimum;        /* what is stored. Shifts are offset * minimum. */
    union column weight, value, level, square, product; /* the sums for that */
};

struct candidate {
    struct line line;
    reals error;
};

static float as_half(float value) { return half_to_float(half_from_float(value)); }

/* Where the importance is unknown, models lose least if large values count a little more than the others. */
static void load_groups(struct state *state, const float *values, const float *importance) {
    int size = SEARCH_VALUES / state->group_count;
    for (int vector = 0; vector < state->group_count / LANES; vector++) {
        struct groups *groups = &state->groups[vector];
        words starts = (words)(lane_numbers() + vector * LANES) * size;
        reals mean_square = {0};
        for (int i = 0; i < size; i++) {
            groups->values[i] = (reals)look_up_word((const uint32_t *)values + i, &starts);
            mean_square += groups->values[i] * groups->values[i] * (1.0f / size);
        }
        groups->size = size;
        groups->total_weight = groups->total_value = groups->total_square = splat(0);
        for (int i = 0; i < size; i++) {
            reals value = groups->values[i];
            reals weight = importance ? (reals)look_up_word((const uint32_t *)importance + i, &starts)
                                      : 1 + 0.15f * quotient_or_zero(value * value, mean_square);
            groups->weights[i] = weight;
            groups->total_weight += weight;
            groups->total_value += weight * value;
            groups->total_square += weight * value * value;
        }
        state->weight.vectors[vector] = groups->total_weight;
        state->value.vectors[vector] = groups->total_value;
    }
}

static reals error_of(const struct groups *groups, struct sums sums, struct line line) {
    return groups->total_square + line.scale * (line.scale * sums.square - 2 * sums.product) +
           line.shift * (line.shift * groups->total_weight + 2 * (line.scale * sums.level - groups->total_value));
}

static struct line least_squares(const struct state *state, const struct groups *groups, struct sums sums) {
    struct line through_zero = {quotient_or_zero(sums.product, sums.square), splat(0)};
    if (!state->has_shifts)
        return through_zero;
    reals spread = groups->total_weight * sums.square - sums.level * sums.level;
    reals scale = (groups->total_weight * sums.product - sums.level * groups->total_value) / spread;
    scale = choose(spread > 1e-5f * groups->total_weight * sums.square, scale, splat(0));
    reals shift = (groups->total_value - scale * sums.level) / groups->total_weight;
    /* The groups of a large block share the sign of their shifts. */
    integers is_allowed = state->block_groups > 1 ? shift <= 0 : ~(integers){0};
    return (struct line){choose(is_allowed, scale, through_zero.scale), choose(is_allowed, shift, splat(0))};
}

static void try_line(const struct state *state, const struct groups *groups, struct line line, struct candidate *best) {
    struct sums sums = ISA(fit)(state->search, groups, line, NULL);
    line = least_squares(state, groups, sums);
    reals error = error_of(groups, sums, line);
    integers is_better = error < best->error;
    best->line =
        (struct line){choose(is_better, line.scale, best->line.scale), choose(is_better, line.shift, best->line.shift)};
    best->error = minimum(error, best->error);
}

static float reach(const struct recipe *recipe, int index) {
    return recipe->first_try + (recipe->last_try - recipe->first_try) * index / (recipe->tries - 1);
}

static struct line best_line(const struct state *state, const struct groups *groups) {
    const struct recipe *recipe = &state->search->recipe;
    reals least = state->block_groups > 1 ? splat(0) : groups->values[0], most = groups->values[0];
    for (int i = 0; i < groups->size; i++) {
        least = minimum(least, groups->values[i]);
        most = maximum(most, groups->values[i]);
    }
    reals extreme = choose(most > -least, most, least);

    /* A group that is not finite keeps this line, so that it shows in the result. */
    struct candidate best = {{splat(NAN), splat(0)}, splat(INFINITY)};
    for (int index = 0; index < recipe->tries; index++) {
        float beyond = reach(recipe, index);
        for (int other = 0; state->has_shifts && other < recipe->tries; other++) {
            float below = reach(recipe, other);
            reals scale = (most - least) / (recipe->highest + beyond + below);
            try_line(state, groups, (struct line){scale, least + below * scale}, &best);
        }
        if (state->has_shifts)
            continue;
        reals top = recipe->spacing == CODEBOOK ? magnitude_of(extreme) : extreme;
        try_line(state, groups, (struct line){top / (recipe->highest + beyond), splat(0)}, &best);
        if (recipe->lowest < -recipe->highest) /* a negative scale gives other levels */
            try_line(state, groups, (struct line){top / (recipe->lowest - beyond), splat(0)}, &best);
    }
    for (int refit = 0; refit < REFITS; refit++)
        try_line(state, groups, best.line, &best);
    return best.line;
}

/* Gives the block's extreme scale and shift the extreme multiples. */
static void choose_floats(struct state *state, int first) {
    const struct recipe *recipe = &state->search->recipe;
    float scale = 0, shift = 0;
    for (int group = first; group < first + state->block_groups; group++) {
        float own = state->wanted_scale.at[group];
        scale = isnan(own) || fabsf(own) > fabsf(scale) ? own : scale;
        shift = fabsf(state->wanted_shift.at[group]) > fabsf(shift) ? state->wanted_shift.at[group] : shift;
    }
    if (state->block_groups > 1) {
        scale /= recipe->lowest_scale < 0 ? recipe->lowest_scale : recipe->highest_scale;
        shift /= recipe->highest_scale;
    }
    for (int group = first; group < first + state->block_groups; group++) {
        state->factor.at[group] = as_half(scale * state->stored_per_factor) / state->stored_per_factor;
        state->offset.at[group] = as_half(shift);
        state->scale.at[group] = state->minimum.at[group] = 1;
    }
}

static void choose_multiples(struct state *state, int vector) {
    const struct recipe *recipe = &state->search->recipe;
    const struct groups *groups = &state->groups[vector];
    const float lowest = recipe->lowest_scale, step = recipe->scale_step,
                last = (recipe->highest_scale - lowest) / step;
    reals factor = state->factor.vectors[vector], offset = state->offset.vectors[vector], least = splat(INFINITY);
    reals wanted_scale = (quotient_or_zero(state->wanted_scale.vectors[vector], factor) - lowest) / step;
    reals wanted_minimum = quotient_or_zero(state->wanted_shift.vectors[vector], offset);
    for (int up = -1; up <= 1; up++) {
        for (int across = -state->has_shifts; across <= state->has_shifts; across++) {
            reals scale = nearest_within(wanted_scale + (float)up, 0, last) * step + lowest;
            reals multiple = nearest_within(wanted_minimum + (float)across, 0, last);
            struct line line = {factor * scale, offset * multiple};
            struct sums sums = ISA(fit)(state->search, groups, line, NULL);
            reals error = error_of(groups, sums, line);
#define KEEP_IF_BETTER(column, own) \
    state->column.vectors[vector] = choose(error < least, own, state->column.vectors[vector])
            KEEP_IF_BETTER(scale, scale);
            KEEP_IF_BETTER(minimum, multiple);
            KEEP_IF_BETTER(level, sums.level);
            KEEP_IF_BETTER(square, sums.square);
            KEEP_IF_BETTER(product, sums.product);
            least = minimum(error, least);
        }
    }
}

/* Least squares again, with the multiples and the levels as they are. */
static void refit_floats(struct state *state, int first) {
    double scales = 0, mixed = 0, minimums = 0, by_scale = 0, by_minimum = 0;
    for (int group = first; group < first + state->block_groups; group++) {
        double scale = state->scale.at[group], multiple = state->minimum.at[group];
        scales += scale * scale * state->square.at[group];
        mixed += scale * multiple * state->level.at[group];
        minimums += multiple * multiple * state->weight.at[group];
        by_scale += scale * state->product.at[group];
        by_minimum += multiple * state->value.at[group];
    }
    double spread = scales * minimums - mixed * mixed;
    if (!isfinite(state->factor.at[first]) || !(state->has_shifts ? spread > 1e-5 * scales * minimums : scales > 0))
        return;
    float factor = state->has_shifts ? (by_scale * minimums - by_minimum * mixed) / spread : by_scale / scales;
    float offset = state->has_shifts ? (by_minimum * scales - by_scale * mixed) / spread : 0;
    for (int group = first; group < first + state->block_groups; group++) {
        state->factor.at[group] = as_half(factor * state->stored_per_factor) / state->stored_per_factor;
        state->offset.at[group] = as_half(offset);
    }
}

static void write_blocks(const struct state *state, int count, char *blocks) {
    const struct format format = format_of(state->search->type);
    const int size = format.group_size, entry_size = state->search->recipe.entry_size,
              entries = entry_size ? size / entry_size : 0;
    uint8_t codes[SEARCH_VALUES];
    uint16_t indices[SEARCH_VALUES / 4];
    int32_t scales[MOST_GROUPS], minimums[MOST_GROUPS];
    for (int vector = 0; vector < state->group_count / LANES; vector++) {
        struct choices choices;
        struct line line = {state->factor.vectors[vector] * state->scale.vectors[vector],
                            state->offset.vectors[vector] * state->minimum.vectors[vector]};
        ISA(fit)(state->search, &state->groups[vector], line, &choices);
        for (int lane = 0, group = vector * LANES; lane < LANES; lane++, group++) {
            for (int i = 0; i < size; i++)
                codes[group * size + i] = choices.codes[i][lane];
            for (int i = 0; i < entries; i++)
                indices[group * entries + i] = choices.entries[i][lane];
            scales[group] = state->scale.at[group];
            minimums[group] = state->minimum.at[group];
        }
    }
    for (int group = 0; group * size < count; group += state->block_groups, blocks += format.block_bytes) {
        struct block_fields fields = {
            .factor = state->factor.at[group] * state->stored_per_factor,
            .offset = state->block_groups > 1 ? -state->offset.at[group] : state->offset.at[group],
            .scales = scales + group,
            .minimums = minimums + group,
            .codes = codes + group * size,
            .entries = indices + group * entries,
        };
        pack_block(state->search->type, &fields, blocks);
    }
}

void ISA(search)(const struct search *search, const float *values, const float *importance, int count, char *blocks) {
    struct state state = {
        .search = search,
        .group_count = SEARCH_VALUES / format_of(search->type).group_size,
        .block_groups = block_groups(search->type),
        .has_shifts = !format_of(search->type).zero,
        .stored_per_factor = search->type == PYLLM_IQ2_S ? 8 : 1,
    };
    load_groups(&state, values, importance);
    for (int vector = 0; vector < state.group_count / LANES; vector++) {
        struct line line = best_line(&state, &state.groups[vector]);
        state.wanted_scale.vectors[vector] = line.scale;
        state.wanted_shift.vectors[vector] = line.shift;
    }
    for (int first = 0; first < state.group_count; first += state.block_groups)
        choose_floats(&state, first);
    for (int round = 0; state.block_groups > 1 && round < BLOCK_ROUNDS; round++) {
        for (int vector = 0; vector < state.group_count / LANES; vector++)
            choose_multiples(&state, vector);
        for (int first = 0; first < state.group_count; first += state.block_groups)
            refit_floats(&state, first);
    }
    write_blocks(&state, count, blocks);
}
