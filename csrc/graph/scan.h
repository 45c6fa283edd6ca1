/* The two scans, which keep a matrix for each head of each sequence. */
#pragma once

#include "graph/graph.h"

INLINE bool is_scan(const pyllm_tensor *node) {
    return node->op == PYLLM_OP_SSM_SCAN || node->op == PYLLM_OP_LINEAR_ATTENTION;
}

/* What addresses a write to the state. A column of the state is as long as one of these. */
INLINE const pyllm_tensor *scan_keys(const pyllm_tensor *node) {
    return node->inputs[node->op == PYLLM_OP_SSM_SCAN ? 3 : 1];
}
