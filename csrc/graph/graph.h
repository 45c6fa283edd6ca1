/* Graphs and their tensors. A tensor is also the node that computes it, and comes after its inputs in the graph. */
#pragma once

#include "base/allocate.h"
#include "graph/constants.h"
#include "graph/weight.h"
#include "memory/layout.h"

enum { MAX_INPUTS = PYLLM_MAX_INPUTS };

/* Where a tensor's rows are. Only a plan's own copy of a graph has this filled in. */
struct storage {
    char *data;
    size_t row_stride;
    /* Or: the tensor never leaves a fused stage, and each thread holds just its current row, in its scratch. */
    bool in_scratch;
    size_t scratch_offset;
};

struct pyllm_tensor {
    pyllm_graph *graph;
    int index;

    pyllm_op op;
    pyllm_op_options options;
    pyllm_tensor *inputs[MAX_INPUTS]; /* NULL past the last, and for an optional one that is absent */

    int device;
    const char *device_reason;

    pyllm_layout layout;
    int64_t strides[PYLLM_MAX_RANK]; /* in elements, within a row */

    union {
        int input_number;
        const pyllm_weight *weight;
        int64_t view_offset; /* in elements, into inputs[0], which is never a view itself */
        struct cache_layer cache_layer;
        int64_t state_offset; /* in floats, into a sequence's state */
    };
    struct storage storage;
    const char *name;
};

struct pyllm_graph {
    pyllm_tensor **tensors;
    int count, capacity;
    int input_count;
    int device; /* of the latest op */
    struct memory_layout memory;
    struct memory_layout source_memory; /* it has no pools unless an op attends to a source */
    struct arena arena;
};

#define EACH_INPUT(index, node)                      \
    for (int index = 0; index < MAX_INPUTS; index++) \
        if ((node)->inputs[index])

#define EACH_CACHE_WRITE(node, graph)                                   \
    for (const pyllm_tensor *node = pyllm_graph_tensor(graph, 0); node; \
         node = pyllm_graph_tensor(graph, node->index + 1))             \
        if (node->op == PYLLM_OP_CACHE_WRITE)

/* That its cache serves the graph, and that it is in no step. */
pyllm_status check_idle_sequence(const pyllm_sequence *sequence, const pyllm_graph *graph);

/* Adds a copy of `tensor`, whose layout and strides are already right. */
pyllm_status graph_append(pyllm_graph *graph, const pyllm_tensor *tensor, pyllm_tensor **result);

/* Checks the inputs of `node`, infers its layout and its device, finds room for what it keeps, and adds it. */
pyllm_status graph_apply(pyllm_tensor node, pyllm_tensor **result);

void place_node(pyllm_tensor *node);

/* Adds a view of all of `x`. */
pyllm_status alias(const pyllm_tensor *x, pyllm_tensor **result);

/* Refuses what pyllm_remember() gave, whose rows are never written. */
pyllm_status check_has_values(const char *op, const pyllm_tensor *tensor);

pyllm_status check_shape(const char *op, int rank, const int64_t *shape, int64_t max_elements);
void set_dense_strides(pyllm_tensor *tensor);

/* Such as "F32 [tokens, 8, 64]". */
struct description {
    char text[192];
};
struct description describe(const pyllm_layout *layout);
PYLLM_API struct description pyllm_describe_bad_index(const pyllm_tensor *node); /* for the CUDA library too */

/* Kernels index within a row with an int. */
#define MAX_ROW_ELEMENTS (INT32_MAX / 4)

INLINE int64_t product(const int64_t *sizes, int count) {
    int64_t total = 1;
    for (int axis = 0; axis < count; axis++)
        total *= sizes[axis];
    return total;
}

INLINE int64_t row_elements(const pyllm_tensor *tensor) { return product(tensor->layout.shape, tensor->layout.rank); }

INLINE size_t row_bytes(const pyllm_tensor *tensor) {
    return pyllm_row_bytes(tensor->layout.type, row_elements(tensor));
}

INLINE int64_t last_size(const pyllm_tensor *tensor) {
    return tensor->layout.rank ? tensor->layout.shape[tensor->layout.rank - 1] : 1;
}

/* How many runs of the last axis a row has. */
INLINE int64_t row_vectors(const pyllm_tensor *tensor) {
    return product(tensor->layout.shape, tensor->layout.rank - 1);
}

INLINE bool is_dense(const pyllm_tensor *tensor) {
    int64_t expected = 1;
    for (int axis = tensor->layout.rank - 1; axis >= 0; expected *= tensor->layout.shape[axis--])
        if (tensor->layout.shape[axis] > 1 && tensor->strides[axis] != expected)
            return false;
    return true;
}

/* The tensor that owns the memory. */
INLINE const pyllm_tensor *root_of(const pyllm_tensor *tensor) {
    return tensor->op == PYLLM_OP_VIEW ? tensor->inputs[0] : tensor;
}

/* The stride of `tensor` along an axis of a result of `rank` axes that it is broadcast to. */
INLINE int64_t broadcast_stride(const pyllm_tensor *tensor, int rank, int axis) {
    axis -= rank - tensor->layout.rank;
    return axis < 0 || tensor->layout.shape[axis] == 1 ? 0 : tensor->strides[axis];
}
