/* The op table: what each op accepts, and how it may be scheduled. csrc/ref/ says what each computes. */
#pragma once

#include "graph/graph.h"

enum op_kind {
    OP_PASSIVE,  /* computes nothing */
    OP_BY_ROW,   /* of an input with the same kind of rows, a row needs only the same row; chains of these fuse */
    OP_WIDE,     /* works on many rows at once, and splits its work as it sees fit */
    OP_TRANSFER, /* brings its input from another device */
};

struct op_definition {
    const char *name;
    enum op_kind kind;
    int input_count, optional_inputs;
    /* Checks the node's inputs and options, and sets its layout. */
    pyllm_status (*infer)(pyllm_tensor *node);
    /* Adds what the node keeps for each sequence. Such a node runs in every plan, or later steps would miss that. */
    pyllm_status (*claim_memory)(pyllm_tensor *node, struct memory_layout *memory);
    bool any_strides;       /* otherwise the planner copies an input whose rows have gaps */
    unsigned matrix_inputs; /* a bit for each that is a weight of any type and layout */
    bool reads_other_rows;  /* a by-row op that can start a chain, but cannot continue one */
};

extern const struct op_definition op_table[PYLLM_OP_COUNT];

INLINE bool is_matrix_input(const pyllm_tensor *node, int index) {
    return op_table[node->op].matrix_inputs >> index & 1;
}
