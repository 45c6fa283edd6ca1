/* The kernels of one instruction set, as the CPU backend sees them. */
#pragma once

#include "graph/backend.h"

struct instruction_set {
    int panel_height;
    void (*resolve)(struct kernel *kernel, int64_t max_rows);
    /* Writes a whole panel of `weight` from `height` rows, which may be fewer than a panel's. */
    void (*interleave)(const pyllm_weight *weight, const char *rows, int height, char *panel);
    const struct selection *selection;
    search_function *search;

    int64_t (*probe_products)(pyllm_type type); /* returns the operations that it did */
    void (*probe_reads)(const char *data, size_t bytes, bool several_streams);
};

/* Ops that only move data are the same for every instruction set. */
row_function cpu_copy, cpu_concat, cpu_gather, cpu_select_outputs, cpu_to_float, cpu_neighbours;

/* The offset in `input` of the run of the last axis numbered `vector` in `result`, to which it is broadcast. */
INLINE int64_t vector_offset(const pyllm_tensor *input, const pyllm_layout *result, int vector) {
    int64_t offset = 0;
    for (int axis = result->rank - 2; axis >= 0; vector /= (int)result->shape[axis--])
        offset += vector % (int)result->shape[axis] * broadcast_stride(input, result->rank, axis);
    return offset;
}
