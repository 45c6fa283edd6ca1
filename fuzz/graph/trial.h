/* One trial: a graph is built as some bytes say, planned, and run on sequences that are forked, rewound and stored. */
#pragma once

#include "choices.h"
#include "pyllm.h"

enum { MOST_TENSORS = 96, MOST_BLOCKS = 2048, MOST_ELEMENTS = 1 << 14, SOURCE_SIZE = 8 };

struct trial {
    struct choices choices;
    pyllm_backend *backend;
    bool unfused;
    uint64_t digest; /* of every status and result */

    pyllm_graph *graph;
    pyllm_graph *source_graph; /* which the other may attend to */
    pyllm_tensor *source_memory;
    pyllm_tensor *tensors[MOST_TENSORS];
    pyllm_weight *weights[MOST_TENSORS];
    int tensor_count, weight_count;

    void *blocks[MOST_BLOCKS]; /* freed at the end */
    int block_count;
};

/* Exactly as many bytes as were asked for, so that a sanitizer sees whatever passes them. */
void *allocate(struct trial *trial, size_t bytes);

/* F32 or I32. */
void *random_values(struct trial *trial, pyllm_type type, int64_t count);

void digest(struct trial *trial, const void *data, size_t bytes);
bool succeeds(struct trial *trial, pyllm_status status);

/* Ends the process unless the core has kept a promise. */
void expect(bool condition, const char *promise);

void build_graph(struct trial *trial);
void run_graph(struct trial *trial);
pyllm_sampling *any_sampling(struct trial *trial, int32_t vocabulary_size);
void digest_sampling(struct trial *trial, const pyllm_sampling *sampling);

static inline int64_t elements_of(const pyllm_layout *layout) {
    int64_t count = 1;
    for (int axis = 0; axis < layout->rank; axis++)
        count *= layout->shape[axis];
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
