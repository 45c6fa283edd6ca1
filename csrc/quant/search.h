/* The interface of the encoder that searches, which each instruction set compiles. */
#pragma once

#include "quant/recipe.h"

enum { SEARCH_VALUES = 2 * LARGEST_BLOCK };

struct search {
    pyllm_type type;
    struct recipe recipe;
    const uint32_t *neighbours; /* for a codebook */
};

/* Encodes the first `count` of SEARCH_VALUES values. `importance` may be NULL, and is otherwise positive. */
typedef void search_function(const struct search *search, const float *values, const float *importance, int count,
                             char *blocks);
