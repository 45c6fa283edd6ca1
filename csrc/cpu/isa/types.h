/* Vectors of LANES lanes, on which C's operators work lane by lane. Part of each header of primitives. */
#pragma once

#include <string.h>

#include "base/common.h"

typedef float reals __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

INLINE words splat_word(const void *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return word + (words){0};
}
