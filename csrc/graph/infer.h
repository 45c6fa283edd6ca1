/* What the files that check ops share. */
#pragma once

#include <inttypes.h>
#include <math.h>

#include "base/status.h"
#include "graph/ops.h"

/* For functions that have a `node`. Messages start with the op's name. */
#define EXPECT(condition, format, ...) REQUIRE(condition, "%s: " format, op_table[node->op].name, __VA_ARGS__)
#define TEXT(layout) describe(layout).text

INLINE const pyllm_layout *input(const pyllm_tensor *node, int index) { return &node->inputs[index]->layout; }

INLINE bool is_floats(const pyllm_layout *x, pyllm_rows rows, int rank) {
    return x->type == PYLLM_F32 && x->rows == rows && x->rank == rank;
}

INLINE bool is_per_head(const pyllm_layout *x) { return is_floats(x, PYLLM_ROWS_TOKENS, 2); }

/* sequence_ops.c has the ops that look across a sequence's tokens. */
typedef pyllm_status infer_function(pyllm_tensor *node);
typedef pyllm_status claim_function(pyllm_tensor *node, struct memory_layout *memory);

infer_function infer_cache_write, infer_attention, infer_expanded_attention;
infer_function infer_neighbours, infer_ssm_scan, infer_linear_attention;
claim_function claim_pages, claim_whole_sequence, claim_neighbours, claim_ssm_state, claim_linear_state;
