/* Rows of any type to and from floats. `count` is a whole number of blocks, and rows may be unaligned. */
#pragma once

#include "quant/format.h"

void decode_row(pyllm_type type, const void *row, float *values, int64_t count);

bool can_encode(pyllm_type type);
void encode_row(pyllm_type type, const float *values, void *row, int64_t count);
