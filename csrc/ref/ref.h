/* The reference backend: each op as plainly as it can be written, a row at a time and in double precision. */
#pragma once

#include "graph/backend.h"

row_function ref_copy, ref_concat, ref_gather, ref_select_outputs, ref_to_float, ref_round;
row_function ref_binary, ref_unary, ref_sum, ref_norm, ref_group_norm, ref_softmax;
row_function ref_rope_table, ref_rope, ref_cache_write, ref_attention, ref_expanded_attention;
row_function ref_matmul, ref_moe_route;
row_function ref_neighbours, ref_ssm_scan, ref_linear_attention;
row_function ref_sample;

extern const struct selection ref_selection;

/* Where element `index` of a result with this layout is found in `input`, which may be strided or broadcast. */
int64_t element_offset(const pyllm_tensor *input, const pyllm_layout *result, int64_t index);
