// What the kernels are told, and the functions that launch them. A pointer here is to a GPU's memory.
#pragma once

#include "cuda/failure.hpp"

extern "C" {
#include "graph/constants.h"
#include "memory/layout.h"
#include "quant/segment.h"
}

enum { WARP = 32 };

// Where a launch goes.
struct Target {
    cudaStream_t stream;
    int multiprocessors;
};

// ---- The step ----

// Where a sequence's spans of attention wait to be merged, if they go to different blocks.
struct Partials {
    int first, spans; // the second is for each token, and 0 if attention is not split
};

struct Sequence {
    int first_row, token_count, length, source_length; // the lengths are from before the step
    int tables[2][MAX_POOLS]; // where page 0 of each pool would be in `Step::pages`: its own, then its source's
    int floors[MAX_POOLS];
    Partials partials;
    const float *old_state; // null for zeros
};

// Lengths and page tables are behind pointers, so a graph that was captured in one step serves the next.
struct Step {
    int row_counts[PYLLM_ROWS_OUTPUTS + 1], sequence_count;
    pyllm_cache_type cache_type;
    int split_count, most_spans; // the sequences whose attention is split, and the spans of the longest
    float *partials;
    const Sequence *sequences;
    const int *positions, *sequence_of, *output_rows;
    float *const *states; // for each token, the one that it is written to, and then a null
    char *const *pages;
};

// Dense rows. Their stride is 0 for a tensor that is the same in every step.
struct Rows {
    char *data;
    int64_t stride;

    template <typename Element = float> __device__ Element *at(int64_t row) const {
        return reinterpret_cast<Element *>(data + row * stride);
    }
};

// A stack of matrices in the layout of quant/segment.h.
struct Matrices {
    const char *data;
    pyllm_type type;
    int count, rows, columns;
    int64_t stride, bytes; // of a strip or a row of floats, and of a matrix
};

// An op that meets an index out of range writes its number to the queue's flag, and leaves its result unwritten.
struct Alarm {
    int *flag, number;
};

// ---- Chains of by-row ops ----

struct Operand {
    Rows rows;
    int scratch_offset; // if it has no rows in memory, then in the block's shared memory
    bool is_plain;      // an element has the same index as in the result
    int strides[PYLLM_MAX_RANK];
};

struct RowOp {
    pyllm_op op;
    pyllm_rows rows;
    pyllm_type type;
    bool waits; // it reads what was written since the latest barrier
    int rank, shape[PYLLM_MAX_RANK], elements;
    int input_elements[2];
    int axis_size, inner; // of the first input's axis that is summed or joined: its length, and the elements per index
    pyllm_op_options options;
    Operand result, inputs[2];
    union {
        cache_layer layer;
        int64_t state_offset;
        Rows workspace;
        struct {
            Matrices table;
            Alarm alarm;
        } lookup;
    };
};

struct Chain {
    const RowOp *ops;
    int count, widest, scratch_bytes;
    unsigned row_kinds; // a bit for each pyllm_rows among its ops
    bool is_sliceable;  // no element depends on any that is outside its block of 256
};

enum { ROUTING_LISTS = 4 }; // of a float for each expert, in a row's workspace

void launch_chain(Target target, const Step &step, const Chain &chain);

// ---- Products ----

// Some vectors that are multiplied by one matrix.
struct Batch {
    int matrix, first, count;
};

struct Product {
    enum Kind { ONE_MATRIX, BY_HEAD, BY_CHOICE } kind;
    Matrices weights;
    pyllm_rows rows;
    int vectors; // in a row of the result
    Rows input, result, choices;
    int64_t input_stride; // between a row's vectors, or 0 if one serves them all
    Alarm alarm;
    char *workspace;

    // Set for each launch.
    int total, batch_size, batch_count;
    const Batch *batches; // of vectors that were sorted by their choices, or else null
    const int *order;
};

enum { MOST_PRODUCTS = 4 };

size_t grouping_bytes(int matrices, int64_t vectors);

// They must be of one type and kind, with the same vectors.
void launch_products(Target target, const Step &step, const Product *products, int count);

void launch_packing(Target target, pyllm_type type, const char *rows, int row_count, int columns, char *packed);

// ---- Attention ----

enum { SPAN = 2 * PAGE_TOKENS };

struct Attention {
    cache_layer layer;
    pyllm_score_options scores;
    int heads, reach;
    Rows queries, result;
    const float *sinks, *bias;
};

// Attention in the latent space, with the products that lead there and back.
struct ExpandedAttention {
    Attention latent; // its rows are in a workspace
    Matrices to_keys, to_values;
    Rows queries, result;
};

// A query's softmax over one span: its peak, its total, and its sums.
INLINE int64_t partial_floats(const cache_layer &layer) { return 2 + layer.value_size; }

void launch_attention(Target target, const Step &step, const Attention &attention);
void launch_expanded_attention(Target target, const Step &step, const ExpandedAttention &attention);

// ---- Ops along a sequence ----

struct Scan {
    pyllm_op op;
    bool read_first;
    int heads, columns, size, heads_per_key, decays;
    int64_t state_offset;
    Rows inputs[PYLLM_MAX_INPUTS], result;
};

struct GroupNorm {
    int groups, size;
    float epsilon;
    Rows input, result;
};

void launch_scan(Target target, const Step &step, const Scan &scan);
void launch_group_norm(Target target, const Step &step, const GroupNorm &norm);

// ---- Sampling ----

enum { MOST_SAMPLING_BLOCKS = 16 }; // each has scratch for a whole vocabulary

struct Sampler {
    int vocabulary_size;
    Rows logits, tokens;
    char *scratch;
};

void launch_sampler(Target target, const Sampler &sampler, pyllm_sampling *samplings, int count);

// ---- Probes ----

// Whether the library has code that the current device can run.
cudaError_t try_loading_kernels();

// Keeps the tensor cores busy, and returns how many operations that takes.
double launch_multiplications(Target target, float *sink);
