/* What a kernel knows about the batch. Lengths and positions are data here, never shapes or masks. */
#pragma once

#include <stdatomic.h>

#include "graph/graph.h"
#include "memory/cache.h"

struct step_sequence {
    int32_t first_row, token_count;
    struct page *const *pages;
};

struct step {
    int64_t row_counts[PYLLM_ROWS_OUTPUTS + 1];
    int32_t sequence_count;
    const struct step_sequence *sequences;
    const int32_t *positions, *sequence_of; /* for each token */
    const int32_t *output_rows;
    pyllm_type cache_type;

    char *scratch; /* a block for each thread */
    size_t scratch_stride;

    /* A node that met an index out of range. It leaves its result zero or unwritten, and the step fails. */
    const pyllm_tensor *_Atomic bad_index;
};

/* One row of a step, on one thread. */
struct row {
    struct step *step;
    int64_t index;
    char *scratch;
};

INLINE int64_t row_count(const pyllm_tensor *tensor, const struct step *step) {
    return step->row_counts[tensor->layout.rows];
}

/* `scratch` may be NULL outside a fused stage. */
INLINE void *tensor_row(const pyllm_tensor *tensor, int64_t row, char *scratch) {
    const struct storage *storage = &root_of(tensor)->storage;
    char *start = storage->in_scratch ? scratch + storage->scratch_offset : storage->data + row * storage->row_stride;
    return tensor->op == PYLLM_OP_VIEW ? start + tensor->view_offset * sizeof(float) : start;
}

INLINE const void *input_row(const pyllm_tensor *node, int input, struct row row) {
    return tensor_row(node->inputs[input], row.index, row.scratch);
}

INLINE void *result_row(const pyllm_tensor *node, struct row row) { return tensor_row(node, row.index, row.scratch); }

/* The page that holds `position` of the sequence of token `row`. */
INLINE char *page_at(const struct step *step, int64_t row, int64_t position) {
    return step->sequences[step->sequence_of[row]].pages[position / PAGE_TOKENS]->data;
}

/* The first position that a query at `position` sees. */
INLINE int64_t first_visible(const pyllm_attention_options *options, int64_t position) {
    return options->window ? larger(0, position + 1 - options->window) : 0;
}

/* Normalising divides the chosen experts' weights by at least this. */
#define SMALLEST_ROUTING_TOTAL 0x1p-14f
