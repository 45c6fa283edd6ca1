/* The C interface of pyllm's core.
 *
 * Build a graph of symbolic tensors once, make a plan of it for a backend, then run the plan on one batch after
 * another. Nothing here ends the process: a call that can fail returns a status, and pyllm_last_error() says why.
 * An object must outlive those that were made from it, and serves one thread at a time. */
#ifndef PYLLM_H
#define PYLLM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PYLLM_API __attribute__((visibility("default")))

/* ---- Status ---- */

typedef enum pyllm_status {
    PYLLM_OK,
    PYLLM_INVALID_ARGUMENT,
    PYLLM_UNSUPPORTED,
    PYLLM_OUT_OF_MEMORY,
    PYLLM_CACHE_FULL,
    PYLLM_CANCELLED,
    PYLLM_DEVICE_ERROR,
} pyllm_status;

/* The cause of this thread's latest failure. */
PYLLM_API const char *pyllm_last_error(void);

/* ---- The machine ---- */

/* The processors that this process can keep busy: physical cores within its affinity mask and its cgroup quota. */
PYLLM_API int pyllm_default_threads(void);

/* The machine's memory or the cgroup's limit, whichever is less. */
PYLLM_API size_t pyllm_memory_bytes(void);

/* The instruction sets that this build can run here, best first, or NULL past the last. */
PYLLM_API const char *pyllm_instruction_set(int index);

/* ---- Devices ---- */

/* Device 0 is the CPU, and device n + 1 is CUDA's number n. */
#define PYLLM_CPU 0
#define PYLLM_MAX_DEVICES 17

/* Loads the CUDA library, from beside this one or from the path in the variable PYLLM_CUDA_LIBRARY. It fails if there
 * is no GPU, and says whether that, the driver or the library is missing. */
PYLLM_API pyllm_status pyllm_gpu_count(int *count);

typedef struct pyllm_gpu_description {
    char name[256];
    int major, minor; /* the compute capability */
    int driver_version;
    size_t free_bytes, total_bytes;
} pyllm_gpu_description;

/* It fails for a GPU that the library has no code for. */
PYLLM_API pyllm_status pyllm_gpu_describe(int device, pyllm_gpu_description *description);

/* Measures a copy within a GPU's memory, counting the bytes read and those written, and its tensor cores in F16. */
PYLLM_API pyllm_status pyllm_gpu_ceilings(int device, double *bytes_per_second, double *operations_per_second);

/* ---- Types ---- */

/* The values are GGUF's type ids. */
typedef enum pyllm_type {
    PYLLM_F32 = 0,
    PYLLM_F16 = 1,
    PYLLM_Q4_0 = 2,
    PYLLM_Q4_1 = 3,
    PYLLM_Q5_0 = 6,
    PYLLM_Q5_1 = 7,
    PYLLM_Q8_0 = 8,
    PYLLM_Q2_K = 10,
    PYLLM_Q3_K = 11,
    PYLLM_Q4_K = 12,
    PYLLM_Q5_K = 13,
    PYLLM_Q6_K = 14,
    PYLLM_IQ2_XXS = 16,
    PYLLM_IQ2_XS = 17,
    PYLLM_IQ3_XXS = 18,
    PYLLM_IQ1_S = 19,
    PYLLM_IQ4_NL = 20,
    PYLLM_IQ3_S = 21,
    PYLLM_IQ2_S = 22,
    PYLLM_IQ4_XS = 23,
    PYLLM_I32 = 26,
    PYLLM_IQ1_M = 29,
    PYLLM_BF16 = 30,
    PYLLM_TQ1_0 = 34,
    PYLLM_TQ2_0 = 35,
    PYLLM_MXFP4 = 39,
    PYLLM_NVFP4 = 40,
    PYLLM_Q1_0 = 41,
    PYLLM_Q2_0 = 42,
    /* Activations rounded to 8 bits in blocks of 32 or 256. Only plans make these. */
    PYLLM_A8_32 = 126,
    PYLLM_A8_256 = 127,
} pyllm_type;

/* NULL for a type that the core does not have. */
PYLLM_API const char *pyllm_type_name(pyllm_type type);

/* 0 unless `columns` is a whole number of the type's blocks. */
PYLLM_API size_t pyllm_row_bytes(pyllm_type type, int64_t columns);

/* Each is F32, F16, Q8_0 or Q4_0. Latent layers have only keys, and need the two to be the same. */
typedef struct pyllm_cache_type {
    pyllm_type keys, values;
} pyllm_cache_type;

/* ---- Backends ---- */

/* Threads with their kernels, and a queue on each GPU that is used through them. */
typedef struct pyllm_backend pyllm_backend;

/* The tuned CPU backend. A NULL `instruction_set` means the best one, and 0 `threads` the default. */
PYLLM_API pyllm_status pyllm_cpu_backend_create(const char *instruction_set, int threads, pyllm_backend **backend);

/* The scalar backend that defines every op. */
PYLLM_API pyllm_status pyllm_reference_backend_create(pyllm_backend **backend);

PYLLM_API void pyllm_backend_free(pyllm_backend *backend);
PYLLM_API const char *pyllm_backend_name(const pyllm_backend *backend);
PYLLM_API int pyllm_backend_threads(const pyllm_backend *backend);

/* Measure what a CPU backend's threads can do at best: multiplications and additions with weights of a type, and
 * reading through `bytes` of memory. */
PYLLM_API pyllm_status pyllm_cpu_multiply_ceiling(pyllm_backend *backend, pyllm_type type,
                                                  double *operations_per_second);
PYLLM_API pyllm_status pyllm_cpu_read_ceiling(pyllm_backend *backend, size_t bytes, double *bytes_per_second);

/* ---- Weights ---- */

/* The most axes that a weight, or one row of a tensor, can have. */
#define PYLLM_MAX_RANK 4

typedef struct pyllm_weight pyllm_weight;

/* Describes a weight. It can join a graph at once, and needs its data before the graph is planned. */
PYLLM_API pyllm_status pyllm_weight_create(pyllm_type type, int rank, const int64_t *shape, pyllm_weight **weight);
PYLLM_API void pyllm_weight_free(pyllm_weight *weight);

/* For whoever looks at the inputs of an op. The name is copied. */
PYLLM_API pyllm_status pyllm_weight_name(pyllm_weight *weight, const char *name);

/* Says where a matrix or a table is to be packed, and so where the ops that read it will run. It must have no data
 * yet. Weights of other ops stay on the CPU, and each plan copies them to where it needs them. */
PYLLM_API pyllm_status pyllm_weight_place(pyllm_weight *weight, int device);
PYLLM_API int pyllm_weight_device(const pyllm_weight *weight);
PYLLM_API size_t pyllm_weight_gpu_bytes(const pyllm_weight *weight);

/* Uses `data` in place, so it must outlive the weight. */
PYLLM_API pyllm_status pyllm_weight_borrow(pyllm_weight *weight, const void *data, size_t bytes);

/* Copies a matrix, or a stack of them, into the memory and the layout that suit `backend`, which owns the copy. */
PYLLM_API pyllm_status pyllm_weight_pack(pyllm_weight *weight, pyllm_backend *backend, const void *data, size_t bytes);

/* Rounds `rows` rows from any weight type to a float type, Q8_0 or Q4_0, on the backend's threads. */
PYLLM_API pyllm_status pyllm_convert_rows(pyllm_backend *backend, pyllm_type source_type, const void *source,
                                          pyllm_type target_type, void *target, int64_t rows, int64_t columns);

/* The same, but searches for the scales and codes with the least error, to any type that pyllm_can_quantize() accepts.
 * `importance` may be NULL, or else weighs each column's squared error. The bytes are the same on every CPU backend. */
PYLLM_API pyllm_status pyllm_quantize_rows(pyllm_backend *backend, pyllm_type source_type, const void *source,
                                           pyllm_type target_type, void *target, int64_t rows, int64_t columns,
                                           const float *importance);
PYLLM_API bool pyllm_can_quantize(pyllm_type type);

/* Finds the first row that holds a NaN or an infinity, or gives -1. */
PYLLM_API pyllm_status pyllm_find_non_finite_row(pyllm_backend *backend, pyllm_type type, const void *data,
                                                 int64_t rows, int64_t columns, int64_t *row);

/* ---- Graphs ---- */

typedef struct pyllm_graph pyllm_graph;
typedef struct pyllm_tensor pyllm_tensor;

/* What a tensor has one row for. The count is symbolic until a batch is run. */
typedef enum pyllm_rows {
    PYLLM_ROWS_NONE, /* no symbolic axis: the tensor is the same in every step */
    PYLLM_ROWS_TOKENS,
    PYLLM_ROWS_OUTPUTS,
} pyllm_rows;

/* A tensor is [rows, ...shape], in NumPy order. Axes are always counted within the row. */
typedef struct pyllm_layout {
    pyllm_type type;
    pyllm_rows rows;
    int rank;
    int64_t shape[PYLLM_MAX_RANK];
} pyllm_layout;

typedef enum pyllm_op {
    /* Made by functions of their own, below. */
    PYLLM_OP_INPUT,
    PYLLM_OP_POSITIONS,
    PYLLM_OP_WEIGHT,
    PYLLM_OP_VIEW,
    PYLLM_OP_CACHE_WRITE,
    PYLLM_OP_ATTENTION,
    PYLLM_OP_EXPANDED_ATTENTION,
    /* Made by plans. */
    PYLLM_OP_ROUND,
    PYLLM_OP_TRANSFER,

    PYLLM_OP_COPY,           /* (x) -> x without gaps */
    PYLLM_OP_CONCAT,         /* (a, b), axis */
    PYLLM_OP_GATHER,         /* (weight [n, width], ids [...]) -> [..., width] */
    PYLLM_OP_SELECT_OUTPUTS, /* (x [tokens, ...]) -> [outputs, ...] */
    PYLLM_OP_TO_FLOAT,       /* (I32 x) */

    /* (a, b), broadcast as in NumPy. */
    PYLLM_OP_ADD,
    PYLLM_OP_SUBTRACT,
    PYLLM_OP_MULTIPLY,
    PYLLM_OP_DIVIDE,
    PYLLM_OP_MINIMUM,
    PYLLM_OP_MAXIMUM,

    /* (x), elementwise. */
    PYLLM_OP_EXP,
    PYLLM_OP_LOG,
    PYLLM_OP_FLOOR,
    PYLLM_OP_SIGMOID,
    PYLLM_OP_SOFTPLUS,
    PYLLM_OP_TANH,
    PYLLM_OP_RELU,
    PYLLM_OP_SILU,
    PYLLM_OP_GELU_ERF,
    PYLLM_OP_GELU, /* the tanh form */

    PYLLM_OP_SUM, /* (x), axis: adds in index order and drops the axis */

    /* (x), over the last axis. The norms take an epsilon and have no weight. */
    PYLLM_OP_RMS_NORM,
    PYLLM_OP_LAYER_NORM,
    PYLLM_OP_SOFTMAX,
    PYLLM_OP_GROUP_NORM, /* (x [tokens, groups, size]): a layer norm over all the tokens of a sequence together */

    PYLLM_OP_ROPE_TABLE, /* (frequencies [pairs]), magnitude -> cosines and sines [tokens, 2, pairs] */
    PYLLM_OP_ROPE,       /* (x [tokens, heads, size], table), interleaved: turns the first 2 * pairs of each head */

    /* (weight [out, in], x [rows, ..., in]) -> [rows, ..., out], or
     * (weight [heads, out, in], x [rows, heads, in]) -> [rows, heads, out] */
    PYLLM_OP_MATMUL,
    /* (logits [rows, experts], optional bias [experts]), route -> [rows, 2, used]: I32 choices, then F32 weights.
     * The bias is added to the scores for choosing, and is no part of the weights. */
    PYLLM_OP_MOE_ROUTE,
    PYLLM_OP_EXPERT_MATMUL, /* (weight [experts, out, in], x [rows, (used,) in], choices) -> [rows, used, out] */

    /* The next three keep a state for each sequence, which starts as zeros. */

    /* (x [tokens, ...]), neighbours -> [tokens, before + 1 + after, ...]: the rows around each, and zeros outside its
     * sequence. Convolutions and token shifts are made of this. */
    PYLLM_OP_NEIGHBOURS,
    /* (x [tokens, channels], step [tokens, channels], rates [size, channels], write [tokens, size], read [tokens,
     * size]) -> [tokens, channels]. For each token, state = exp(step * rates) * state + outer(write, step * x), and the
     * result is read @ state. */
    PYLLM_OP_SSM_SCAN,
    /* (queries, keys [tokens, key heads, key size], values [tokens, heads, value size], decay [tokens, heads, key size
     * or 1], optional rate [tokens, heads]), read_first -> [tokens, heads, value size]. Consecutive heads share a key
     * head. For each token and head, state = decay * state + outer(key, value), and the result is query @ state. With a
     * rate, what is written is rate * (value - key @ decayed state): the delta rule. */
    PYLLM_OP_LINEAR_ATTENTION,

    /* (logits [outputs, vocabulary]) -> I32 [outputs]: does each row's pyllm_sampling, and gives its token. */
    PYLLM_OP_SAMPLE,

    PYLLM_OP_COUNT,
} pyllm_op;

typedef struct pyllm_route_options {
    int used;       /* experts per token; ties go to the lower index */
    bool sigmoid;   /* score each expert alone, not by a softmax over all */
    bool normalize; /* make the chosen weights sum to 1 */
    /* With more than one group of consecutive experts, only the best `groups_used` are chosen from. A group's score
     * is the sum of its best `group_terms`. */
    int groups, groups_used, group_terms;
} pyllm_route_options;

typedef struct pyllm_neighbours_options {
    int before, after;
} pyllm_neighbours_options;

typedef struct pyllm_score_options {
    float scale;
    float softcap; /* scaled scores become softcap * tanh(score / softcap); 0 for none */
} pyllm_score_options;

#define PYLLM_WHOLE_SEQUENCE INT32_MAX

typedef struct pyllm_memory_options {
    int32_t window; /* a query sees only positions that are less than this far from its own; 0 for all */
    /* A query also sees ahead, to the end of its block of this many positions. 0 or 1 is causal attention, and
     * PYLLM_WHOLE_SEQUENCE is bidirectional. */
    int32_t block;
    int32_t value_size; /* if there are no values: how many of each key's first elements serve as its value */
} pyllm_memory_options;

typedef union pyllm_op_options {
    int axis;
    float epsilon;
    float magnitude;
    bool interleaved; /* pair i is elements 2i and 2i + 1, not i and i + pairs */
    bool read_first;  /* read the state before the token's own update */
    pyllm_route_options route;
    pyllm_neighbours_options neighbours;
    pyllm_score_options scores;
    pyllm_memory_options memory;
} pyllm_op_options;

PYLLM_API pyllm_status pyllm_graph_create(pyllm_graph **graph);
PYLLM_API void pyllm_graph_free(pyllm_graph *graph);

/* An op runs where its matrix or its cache is, or else where its largest input was computed. One that has none of
 * those runs where the op before it does, or after this call on `device`. */
PYLLM_API pyllm_status pyllm_graph_continue_on(pyllm_graph *graph, int device);

/* The tensors in the order in which they were made, and NULL past the last. */
PYLLM_API const pyllm_tensor *pyllm_graph_tensor(const pyllm_graph *graph, int index);

/* A step can only start at a multiple of this, in each sequence, because tokens see ahead within such blocks. It is 1
 * for a causal graph, and PYLLM_WHOLE_SEQUENCE if a sequence has to come in one step. */
PYLLM_API int32_t pyllm_graph_block(const pyllm_graph *graph);

PYLLM_API const char *pyllm_op_name(pyllm_op op);
PYLLM_API pyllm_op pyllm_tensor_op(const pyllm_tensor *tensor);
PYLLM_API const pyllm_layout *pyllm_tensor_layout(const pyllm_tensor *tensor);
PYLLM_API int pyllm_tensor_device(const pyllm_tensor *tensor);

/* In elements, within a row. */
PYLLM_API const int64_t *pyllm_tensor_strides(const pyllm_tensor *tensor);

#define PYLLM_MAX_INPUTS 5

/* NULL for one that it does not have. A view has one, which is the tensor that holds its values. */
PYLLM_API const pyllm_tensor *pyllm_tensor_input(const pyllm_tensor *tensor, int index);

/* Gives `x` a name, or one more, for eval callbacks. Go on with `result`, which is what they can change.
 *
 * The ops that lead to it and have no name yet are named after it: "attn_norm/rms_norm", "ffn_down/multiply.1". */
PYLLM_API pyllm_status pyllm_name(pyllm_tensor *x, const char *name, pyllm_tensor **result);

/* NULL if it has none. */
PYLLM_API const char *pyllm_tensor_name(const pyllm_tensor *tensor);

/* Why an op runs where it does, such as "its weight is there". NULL for a tensor that nothing computes. */
PYLLM_API const char *pyllm_tensor_device_reason(const pyllm_tensor *tensor);

/* F32 or I32 rows that each batch supplies. Inputs are numbered in the order of these calls. */
PYLLM_API pyllm_status pyllm_input(pyllm_graph *graph, const pyllm_layout *layout, pyllm_tensor **result);

/* I32 [tokens]: where each token is in its sequence. */
PYLLM_API pyllm_status pyllm_positions(pyllm_graph *graph, pyllm_tensor **result);

PYLLM_API pyllm_status pyllm_use_weight(pyllm_graph *graph, const pyllm_weight *weight, pyllm_tensor **result);

/* Adds an op. Optional inputs may be left out, and `options` may be NULL if it has none. */
PYLLM_API pyllm_status pyllm_apply(pyllm_op op, pyllm_tensor *const *inputs, int input_count,
                                   const pyllm_op_options *options, pyllm_tensor **result);

/* Adds a layer to the graph's cache, and writes [tokens, heads, size] keys and values to it. `values` may be NULL. */
PYLLM_API pyllm_status pyllm_remember(pyllm_tensor *keys, pyllm_tensor *values, const pyllm_memory_options *options,
                                      pyllm_tensor **memory);

/* Attention over what pyllm_remember() gave, which any number of calls may share. If that belongs to another, finished
 * graph, every query sees all of its sequence's source (pyllm_sequence_attach).
 *
 * Two more inputs may be NULL. `sinks` [heads] are scores that join the softmax and have no value. `bias` [heads,
 * 2 * reach + 1] is added to the scores of keys from `reach` positions before the query to as many after it. Further
 * away it continues the line through its last two entries, so a reach of 1 gives ALiBi. */
PYLLM_API pyllm_status pyllm_attend(pyllm_tensor *queries, pyllm_tensor *memory, pyllm_tensor *sinks,
                                    pyllm_tensor *bias, const pyllm_score_options *options, pyllm_tensor **result);

/* Attention over one head of latent memory, which is expanded to each head's own keys and values a span at a time. For
 * hundreds of tokens that takes fewer operations than moving the queries to the latent space, and it rounds
 * differently.
 *
 * With a latent of `rank`, the memory's value size, the weights are `to_keys` [heads, rank, size] and `to_values`
 * [heads, value size, rank]. A head's key is `latent @ to_keys[head]`, followed by the rest of the remembered key. */
PYLLM_API pyllm_status pyllm_attend_expanded(pyllm_tensor *queries, pyllm_tensor *memory, pyllm_tensor *to_keys,
                                             pyllm_tensor *to_values, float scale, pyllm_tensor **result);

/* pyllm_remember() and pyllm_attend() at once, for plain causal attention. */
PYLLM_API pyllm_status pyllm_attention(pyllm_tensor *queries, pyllm_tensor *keys, pyllm_tensor *values, float scale,
                                       int32_t window, pyllm_tensor **result);

/* Views, which copy only where strides cannot express the result. */
PYLLM_API pyllm_status pyllm_reshape(pyllm_tensor *x, int rank, const int64_t *shape, pyllm_tensor **result);
PYLLM_API pyllm_status pyllm_broadcast(pyllm_tensor *x, int rank, const int64_t *shape, pyllm_tensor **result);
PYLLM_API pyllm_status pyllm_transpose(pyllm_tensor *x, int first, int second, pyllm_tensor **result);
PYLLM_API pyllm_status pyllm_slice(pyllm_tensor *x, int axis, int64_t start, int64_t stop, int64_t step,
                                   pyllm_tensor **result);
/* The same bits as the other of F32 and I32. */
PYLLM_API pyllm_status pyllm_reinterpret(pyllm_tensor *x, pyllm_type type, pyllm_tensor **result);

/* A step in which each of some sequences of `length` tokens gets `tokens` more, and `outputs` of those are wanted. */
typedef struct pyllm_step_size {
    int32_t sequences, length, tokens, outputs;
    pyllm_cache_type cache_type;
} pyllm_step_size;

/* What the products, attention and scans of a step cannot do without. It is zero for a step that no plan could run. */
typedef struct pyllm_cost {
    double operations[PYLLM_A8_32]; /* multiplications and additions, by the weights' type; F32 where there are none */
    double bytes;                   /* of weights, cache and state, each read once; no two tokens share an expert */
} pyllm_cost;

PYLLM_API pyllm_cost pyllm_graph_cost(const pyllm_graph *graph, const pyllm_step_size *step);
PYLLM_API pyllm_cost pyllm_tensor_cost(const pyllm_tensor *tensor, const pyllm_step_size *step);

/* ---- Sequence memory ---- */

typedef struct pyllm_cache pyllm_cache;
typedef struct pyllm_sequence pyllm_sequence;

/* The pages of the attention layers of `graph`, and its recurrent states, which are always F32. It takes
 * memory as they fill, up to `max_bytes` on all devices together. If any are on a GPU, it needs the backend of the
 * plans that will use it. Otherwise that may be NULL. */
PYLLM_API pyllm_status pyllm_cache_create(const pyllm_graph *graph, pyllm_backend *backend, pyllm_cache_type type,
                                          size_t max_bytes, pyllm_cache **cache);
PYLLM_API void pyllm_cache_free(pyllm_cache *cache);
PYLLM_API size_t pyllm_cache_used_bytes(const pyllm_cache *cache);

/* Gives back the memory of pages that no sequence uses, which it otherwise keeps for the next. */
PYLLM_API void pyllm_cache_trim(pyllm_cache *cache);

/* What one sequence of `length` tokens needs. If the cache forgets, it also holds what its latest step replaced. */
PYLLM_API size_t pyllm_cache_bytes_for(const pyllm_cache *cache, int32_t length);

/* The same for one device, without making a cache. */
PYLLM_API size_t pyllm_graph_cache_bytes(const pyllm_graph *graph, pyllm_cache_type type, int32_t length, int device);

PYLLM_API pyllm_status pyllm_sequence_create(pyllm_cache *cache, pyllm_sequence **sequence);
PYLLM_API void pyllm_sequence_free(pyllm_sequence *sequence);
PYLLM_API int32_t pyllm_sequence_length(const pyllm_sequence *sequence);

/* The memory that some sequences of one cache hold. What they share counts once. */
PYLLM_API size_t pyllm_sequences_bytes(pyllm_sequence *const *sequences, int count);

/* A copy of the first `length` tokens, to which `original` must be able to rewind. The two share their pages until
 * either writes to one. */
PYLLM_API pyllm_status pyllm_sequence_fork(const pyllm_sequence *original, int32_t length, pyllm_sequence **sequence);

/* Trades the contents of two sequences of one cache: a fork can so take the place of its source. */
PYLLM_API pyllm_status pyllm_sequence_swap(pyllm_sequence *first, pyllm_sequence *second);

/* Gives an empty sequence a fork of `source` to attend to, as a decoder does to its encoder's. */
PYLLM_API pyllm_status pyllm_sequence_attach(pyllm_sequence *sequence, const pyllm_sequence *source);
PYLLM_API const pyllm_sequence *pyllm_sequence_source(const pyllm_sequence *sequence);

/* A sequence can always go back to 0, and straight after a step to where that began and to its marks. Other lengths may
 * be out of reach if its cache forgets: pages behind a window are let go, and a recurrent state is replaced. */
PYLLM_API bool pyllm_cache_forgets(const pyllm_cache *cache);
PYLLM_API bool pyllm_cache_has_windows(const pyllm_cache *cache);
PYLLM_API bool pyllm_sequence_can_rewind(const pyllm_sequence *sequence, int32_t length);
PYLLM_API pyllm_status pyllm_sequence_rewind(pyllm_sequence *sequence, int32_t length);

/* Drops `count` tokens from `start` on, moves the later ones up, and rotates their keys back. What had left a layer's
 * window stays out of it. `graph` is any that the cache serves, and says how its keys were rotated.
 *
 * Only the failure of a GPU can stop this halfway, and then leaves the sequence empty. */
PYLLM_API pyllm_status pyllm_sequence_shift(pyllm_sequence *sequence, const pyllm_graph *graph, int32_t start,
                                            int32_t count);

/* Fails, with the reason, if the graph's sequences cannot be shifted. */
PYLLM_API pyllm_status pyllm_graph_check_shift(const pyllm_graph *graph);

/* Takes the next bytes, or supplies them. It returns false to give up. */
typedef bool pyllm_stream(void *user, void *data, size_t bytes);

/* What a sequence remembers, without its source, in a form that is the same on every device: docs/states.md has it.
 * Only an empty sequence can be restored, and it stays empty if that fails. */
PYLLM_API pyllm_status pyllm_sequence_save(const pyllm_sequence *sequence, const pyllm_graph *graph,
                                           pyllm_stream *write, void *user);
PYLLM_API pyllm_status pyllm_sequence_restore(pyllm_sequence *sequence, const pyllm_graph *graph, int32_t length,
                                              pyllm_stream *read, void *user);

/* ---- Sampling ---- */

/* A chain of samplers is plain data, which each step brings anew. docs/sampling.md defines each kind. Every backend
 * chooses the same token from the same logits. */
typedef enum pyllm_sampler_kind {
    PYLLM_SAMPLER_MASK,
    PYLLM_SAMPLER_BIAS,
    PYLLM_SAMPLER_PENALTIES,
    PYLLM_SAMPLER_DRY,
    PYLLM_SAMPLER_TOP_N_SIGMA,
    PYLLM_SAMPLER_TOP_K,
    PYLLM_SAMPLER_TYPICAL,
    PYLLM_SAMPLER_TOP_P,
    PYLLM_SAMPLER_MIN_P,
    PYLLM_SAMPLER_XTC,
    PYLLM_SAMPLER_TEMPERATURE,
    /* These choose a token, and so end a chain. */
    PYLLM_SAMPLER_GREEDY,
    PYLLM_SAMPLER_DIST,
    PYLLM_SAMPLER_MIROSTAT,
    PYLLM_SAMPLER_MIROSTAT_2,
    PYLLM_SAMPLER_ADAPTIVE_P,
    PYLLM_SAMPLER_KIND_COUNT,
} pyllm_sampler_kind;

#define PYLLM_MAX_RANKED 1024 /* the most tokens that are ever put in order: for scores, and by Mirostat */

typedef struct pyllm_bias_options {
    int32_t count;
    const int32_t *tokens;
    const float *values;
} pyllm_bias_options;

typedef struct pyllm_penalty_options {
    int32_t window; /* the latest tokens of the history that count */
    float repetition, frequency, presence;
} pyllm_penalty_options;

typedef struct pyllm_dry_options {
    int32_t window, allowed_length;
    double multiplier, base;
    /* Runs of tokens that no repeat reaches across: rows in ascending order, each filled up with -1. */
    int32_t breaker_count, breaker_width;
    const int32_t *breakers;
} pyllm_dry_options;

typedef struct pyllm_xtc_options {
    double probability, threshold;
} pyllm_xtc_options;

typedef struct pyllm_temperature_options {
    double value, spread, exponent; /* with a spread, it follows the entropy */
} pyllm_temperature_options;

/* For Mirostat, the target is a surprise in bits, and the state is the largest that is let through. For adaptive-p, it
 * is a probability, and the state is the average of those chosen. */
typedef struct pyllm_feedback_options {
    double target, rate;
    int32_t fitted; /* how many of the best tokens the first Mirostat fits its law to */
} pyllm_feedback_options;

typedef struct pyllm_sampler {
    pyllm_sampler_kind kind;
    int32_t min_keep; /* the fewest candidates that typical, top-p, min-p and XTC leave */
    /* A random number is a function of these two and of the draw. */
    uint64_t seed, stream;
    union {
        const uint32_t *mask; /* a bit for each token, lowest first, that is set if it is allowed */
        int32_t k;
        double p, sigmas;
        pyllm_bias_options bias;
        pyllm_penalty_options penalties;
        pyllm_dry_options dry;
        pyllm_xtc_options xtc;
        pyllm_temperature_options temperature;
        pyllm_feedback_options feedback;
    };
} pyllm_sampler;

/* What stopped the sampling of one row. The other rows, and the step, go on. */
typedef enum pyllm_sampling_fault {
    PYLLM_FAULT_NONE,
    PYLLM_FAULT_NAN,
    PYLLM_FAULT_INFINITY,
    PYLLM_FAULT_NO_CANDIDATES,
} pyllm_sampling_fault;

/* The work on one row of logits, and its results. What is left at zero is not asked for. */
typedef struct pyllm_sampling {
    int32_t vocabulary_size;
    const pyllm_sampler *samplers;
    int32_t sampler_count;
    const int32_t *history;
    int32_t history_length;
    uint64_t draw; /* the count of tokens generated so far */
    double state;  /* of the sampler that chooses */

    /* Optional room for the whole vocabulary. If no sampler chooses, it gets the survivors, in the order of their ids.
     */
    int32_t *candidate_tokens;
    float *candidate_logits;

    /* Log-probabilities from the logits as they came. The first is of scored_tokens[0], or if that is -1, of the chosen
     * token. The others, and their tokens, are the likeliest in order, and then -1 if there are too few. */
    int32_t score_count;
    int32_t *scored_tokens;
    float *scores;
    float *all_scores; /* optional room for those of the whole vocabulary */

    pyllm_sampling_fault fault;
    int32_t token; /* or -1 */
    int32_t candidate_count;
    double next_state; /* for the next draw, if the token is accepted */
} pyllm_sampling;

/* Does on the calling thread what PYLLM_OP_SAMPLE does in a step. The logits are those of `count` ascending `tokens`,
 * or with NULL for those, of the whole vocabulary. Any number of threads may share the backend for this. */
PYLLM_API pyllm_status pyllm_sample(const pyllm_backend *backend, pyllm_sampling *sampling, const float *logits,
                                    const int32_t *tokens, int32_t count);

/* ---- Eval callbacks ---- */

typedef enum pyllm_eval_phase {
    /* Once for each node, as a plan is made. Return whether it is wanted: only those nodes cost a step anything. */
    PYLLM_EVAL_ASK,
    /* In each step, when a wanted node has been computed and before anything uses it. Return false to stop the step. */
    PYLLM_EVAL_SHOW,
} pyllm_eval_phase;

/* The result of an op, or a named view of one. It lasts until the callback returns. */
typedef struct pyllm_node {
    const char *name;           /* or else that of its op */
    int number;                 /* how many were wanted before it */
    const pyllm_tensor *tensor; /* what computes its values: this has the op, the inputs and the device */
    pyllm_layout layout;        /* F32 or I32 */
    int64_t strides[PYLLM_MAX_RANK];

    /* The rest is there when it is shown. */
    int64_t rows, row_stride; /* like the other strides, in elements */
    void *data;               /* in the host's memory, whichever device computed it */
    const int64_t *sequences; /* of each row, unless the layout has no symbolic axis */
    const int32_t *positions;
    bool changed; /* set this after writing to `data` */
} pyllm_node;

/* It runs on the thread that makes or runs the plan. */
typedef bool pyllm_eval_callback(void *user, pyllm_eval_phase phase, pyllm_node *node);

/* While an attention node is shown: how much each query attended to each position, as [rows, heads, *width]. They are
 * computed again from the queries and the cache. With NULL for `weights` it only gives the width. */
PYLLM_API pyllm_status pyllm_attention_weights(const pyllm_node *node, float *weights, int32_t *width);

/* Prints a node that is being shown to stdout, with its statistics and corner values. */
PYLLM_API void pyllm_print_node(const pyllm_node *node);

/* For debuggers. Every plan calls this for the nodes that match the shell pattern in the variable PYLLM_BREAK_AT. */
PYLLM_API void pyllm_breakpoint(const char *name, pyllm_node *node);

/* ---- Plans ---- */

typedef struct pyllm_plan pyllm_plan;

typedef struct pyllm_plan_options {
    int32_t max_tokens;           /* in one batch */
    pyllm_tensor *const *outputs; /* written to the batch's buffers */
    int output_count;
    int32_t max_outputs;          /* output rows in one batch; 0 for as many as tokens */
    pyllm_eval_callback *on_eval; /* may be NULL */
    void *user;
    bool unfused; /* run every op on its own; the results are the same bits */
    bool timed;   /* note when each stage runs, which means waiting for a GPU after each */
} pyllm_plan_options;

/* The new tokens of several sequences, end to end. */
typedef struct pyllm_batch {
    int32_t sequence_count;
    pyllm_sequence *const *sequences; /* distinct, and of one cache */
    const int32_t *token_counts;
    int32_t output_row_count;
    const int32_t *output_rows;       /* the tokens that PYLLM_OP_SELECT_OUTPUTS keeps */
    const void *const *inputs;        /* dense rows for each input of the graph */
    void *const *outputs;             /* room for the dense rows of each output of the plan */
    pyllm_sampling *const *samplings; /* one for each output row, if the plan samples */
    /* Lets a step with no outputs return while GPUs still work on it, so that the next can start on the first of them.
     * If it then fails, a later step of the same backend reports that, and the caller has to take both back. */
    bool more_follows;
    /* Optional: the tokens, in ascending order, just after which a sequence must be able to end. Each takes a state. */
    int32_t mark_count;
    const int32_t *marks;
    const int64_t *sequence_numbers; /* by which the eval callback knows the sequences; NULL for 0, 1, 2 and so on */
    bool unobserved;                 /* leaves the eval callback out of this step */
} pyllm_batch;

/* Hooks run on the calling thread, and return false to cancel the step. Any may be NULL. */
typedef struct pyllm_hooks {
    /* Asked several times a second during a long step. */
    bool (*keep_going)(void *user);
    /* The last chance to fill in the samplers' masks, which can so be computed while the model runs. */
    bool (*before_sampling)(void *user);
    void *user;
} pyllm_hooks;

PYLLM_API pyllm_status pyllm_plan_create(const pyllm_graph *graph, pyllm_backend *backend,
                                         const pyllm_plan_options *options, pyllm_plan **plan);
PYLLM_API void pyllm_plan_free(pyllm_plan *plan);

/* What a plan would take on each device for its tensors. The weights need no data for this. Kernels add some more. */
PYLLM_API pyllm_status pyllm_plan_measure(const pyllm_graph *graph, const pyllm_plan_options *options,
                                          size_t bytes[PYLLM_MAX_DEVICES]);

/* How many runs of ops on one device a step has, how many times it waits for its threads, and the address space that
 * its intermediate tensors share. */
PYLLM_API int pyllm_plan_split_count(const pyllm_plan *plan);
PYLLM_API int pyllm_plan_stage_count(const pyllm_plan *plan);
PYLLM_API size_t pyllm_plan_buffer_bytes(const pyllm_plan *plan);

/* Ops that run together: a fused chain, or some that are independent. */
typedef struct pyllm_stage {
    int device, tensor_count;
    bool is_chain;
    double start, end; /* in the latest step of a timed plan, in seconds of the monotonic clock */
} pyllm_stage;

/* Past the last, a stage has no tensors and a tensor is NULL. They include the plan's own copies and roundings. */
PYLLM_API pyllm_stage pyllm_plan_stage(const pyllm_plan *plan, int stage);
PYLLM_API const pyllm_tensor *pyllm_plan_tensor(const pyllm_plan *plan, int stage, int index);

/* Runs one step and appends its tokens to their sequences. After a failure the sequences are as they were. */
PYLLM_API pyllm_status pyllm_plan_run(pyllm_plan *plan, const pyllm_batch *batch, const pyllm_hooks *hooks);

#ifdef __cplusplus
}
#endif

#endif
