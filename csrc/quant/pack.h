/* The inverse of unpack.h, for the formats that have an encoder. */
#pragma once

#include "quant/format.h"

/* One block's numbers, as it stores them. */
struct block_fields {
    float factor, offset;
    const int32_t *scales, *minimums; /* of a large block's groups */
    const uint8_t *codes;             /* ranks among the format's levels, or with a codebook 1 for a minus sign */
    const uint16_t *entries;          /* with a codebook */
};

void pack_block(pyllm_type type, const struct block_fields *fields, char *block);
