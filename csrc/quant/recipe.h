/* What the search for a block's scales and codes has to know of each format that it can write. */
#pragma once

#include "quant/format.h"

enum { NEIGHBOURS = 12 };

struct recipe {
    /* The levels that a scale multiplies. Those of a codebook are magnitudes. */
    enum spacing { NO_RECIPE, EVEN, UNEVEN, CODEBOOK } spacing;
    int lowest, highest;

    /* In large blocks, the range of the scales and minimums. */
    int lowest_scale, highest_scale, scale_step;

    /* The search stretches a group so that its extreme value lands from `first_try` to `last_try` beyond the last
     * level. */
    int tries;
    float first_try, last_try;

    /* For a codebook: how many values an entry has, and how many magnitudes there are, evenly spaced or nearly so. */
    int entry_size, magnitudes;
};

struct recipe recipe_of(pyllm_type type);

/* For each choice of magnitudes, as a number in that base, the NEIGHBOURS nearest entries of the codebook. Each is its
 * index times 2^16, plus its magnitudes' ranks in equal fields of the low 16 bits. NULL if there is no memory. */
const uint32_t *nearest_entries(pyllm_type type);
