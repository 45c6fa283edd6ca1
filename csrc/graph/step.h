/* What a kernel knows about the batch. Lengths and positions are data here, never shapes or masks. */
#pragma once

#include "graph/graph.h"
#include "memory/sequence.h"

struct step_sequence {
    int32_t first_row, token_count;
    const pyllm_sequence *memory; /* its length is still that from before the step */
};

struct step {
    int64_t row_counts[PYLLM_ROWS_OUTPUTS + 1];
    int32_t sequence_count;
    const struct step_sequence *sequences;
    const int32_t *positions, *sequence_of; /* for each token */
    struct page **states;                   /* for each token, the one that it is written to, if the cache has any */
    const int32_t *output_rows;
    pyllm_sampling *const *samplings; /* for each output row */
    pyllm_cache_type cache_type;

    char *scratch; /* a block for each thread */
    size_t scratch_stride;

    const pyllm_tensor *bad_index;
};

/* For a node that met an index out of range. It leaves its result zero or unwritten, and the step fails. */
static inline void report_bad_index(struct step *step, const pyllm_tensor *node) {
    __atomic_store_n(&step->bad_index, node, __ATOMIC_RELAXED);
}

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

INLINE const struct step_sequence *sequence_of(const struct step *step, int64_t row) {
    return &step->sequences[step->sequence_of[row]];
}

/* The page that holds a layer's `position`, for the sequence of token `row`. */
INLINE char *page_at(const struct step *step, const struct cache_layer *layer, int64_t row, int64_t position) {
    const pyllm_sequence *memory = sequence_of(step, row)->memory;
    return (layer->is_in_source ? memory->source : memory)
        ->tables[layer->pool]
        .pages[position / PAGE_TOKENS]
        ->parts[PYLLM_CPU];
}

/* The positions of a layer that token `row` attends to. */
INLINE struct range visible_range(const struct step *step, const struct cache_layer *layer, int64_t row) {
    const struct step_sequence *sequence = sequence_of(step, row);
    if (layer->is_in_source)
        return (struct range){0, sequence->memory->source->length};
    return visible_from(layer, step->positions[row], sequence->memory->tables[layer->pool].floor,
                        sequence->memory->length + sequence->token_count);
}

/* What one head's `count` biases, `stride` apart, add to the score of a key that is `distance` after its query. */
INLINE double distance_bias(const float *biases, int64_t stride, int64_t count, int64_t distance) {
    int64_t reach = count / 2, side = distance < 0 ? -1 : 1;
    const float *centre = biases + reach * stride;
    if (side * distance <= reach)
        return centre[distance * stride];
    double edge = centre[side * reach * stride];
    return edge + (side * distance - reach) * (edge - centre[side * (reach - 1) * stride]);
}

/* A node's part of a sequence's state as it was before the step. */
INLINE const float *old_state(const pyllm_tensor *node, const struct step_sequence *sequence) {
    const pyllm_sequence *memory = sequence->memory;
    return (memory->state ? (const float *)memory->state->parts[PYLLM_CPU] : memory->cache->empty_state) +
           node->state_offset;
}

/* Where it goes after token `row`. The tokens from one mark to the next share a state. */
INLINE float *new_state(const pyllm_tensor *node, const struct step *step, int64_t row) {
    return (float *)step->states[row]->parts[PYLLM_CPU] + node->state_offset;
}

INLINE bool ends_state(const struct step *step, int64_t row) {
    return row + 1 == step->row_counts[PYLLM_ROWS_TOKENS] || step->states[row + 1] != step->states[row];
}
