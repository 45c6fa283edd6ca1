# The part of pyllm.h that the per-step path uses.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t


cdef extern from "pyllm.h" nogil:
    ctypedef bint bool

    ctypedef enum pyllm_status:
        PYLLM_OK
    ctypedef enum pyllm_type:
        PYLLM_I32
    ctypedef enum pyllm_op:
        pass
    ctypedef enum pyllm_rows:
        PYLLM_ROWS_NONE
        PYLLM_ROWS_TOKENS

    ctypedef struct pyllm_backend
    ctypedef struct pyllm_graph
    ctypedef struct pyllm_tensor
    ctypedef struct pyllm_cache
    ctypedef struct pyllm_sequence
    ctypedef struct pyllm_plan

    ctypedef struct pyllm_cache_type:
        pyllm_type keys, values

    ctypedef struct pyllm_layout:
        pyllm_type type
        pyllm_rows rows
        int rank
        int64_t shape[4]

    ctypedef enum pyllm_sampler_kind:
        PYLLM_SAMPLER_MASK
        PYLLM_SAMPLER_BIAS
        PYLLM_SAMPLER_PENALTIES
        PYLLM_SAMPLER_DRY
        PYLLM_SAMPLER_TOP_N_SIGMA
        PYLLM_SAMPLER_TOP_K
        PYLLM_SAMPLER_TYPICAL
        PYLLM_SAMPLER_TOP_P
        PYLLM_SAMPLER_MIN_P
        PYLLM_SAMPLER_XTC
        PYLLM_SAMPLER_TEMPERATURE
        PYLLM_SAMPLER_GREEDY
        PYLLM_SAMPLER_DIST
        PYLLM_SAMPLER_MIROSTAT
        PYLLM_SAMPLER_MIROSTAT_2
        PYLLM_SAMPLER_ADAPTIVE_P
        PYLLM_SAMPLER_KIND_COUNT
    ctypedef enum pyllm_sampling_fault:
        PYLLM_FAULT_NONE
        PYLLM_FAULT_NAN
        PYLLM_FAULT_INFINITY
        PYLLM_FAULT_NO_CANDIDATES
    enum: PYLLM_MAX_RANKED

    ctypedef struct pyllm_bias_options:
        int32_t count
        const int32_t *tokens
        const float *values

    ctypedef struct pyllm_penalty_options:
        int32_t window
        float repetition, frequency, presence

    ctypedef struct pyllm_dry_options:
        int32_t window, allowed_length
        double multiplier, base
        int32_t breaker_count, breaker_width
        const int32_t *breakers

    ctypedef struct pyllm_xtc_options:
        double probability, threshold

    ctypedef struct pyllm_temperature_options:
        double value, spread, exponent

    ctypedef struct pyllm_feedback_options:
        double target, rate
        int32_t fitted

    ctypedef struct pyllm_sampler:
        pyllm_sampler_kind kind
        int32_t min_keep
        uint64_t seed, stream
        const uint32_t *mask
        int32_t k
        double p, sigmas
        pyllm_bias_options bias
        pyllm_penalty_options penalties
        pyllm_dry_options dry
        pyllm_xtc_options xtc
        pyllm_temperature_options temperature
        pyllm_feedback_options feedback

    ctypedef struct pyllm_sampling:
        int32_t vocabulary_size
        const pyllm_sampler *samplers
        int32_t sampler_count
        const int32_t *history
        int32_t history_length
        uint64_t draw
        double state
        int32_t *candidate_tokens
        float *candidate_logits
        int32_t score_count
        int32_t *scored_tokens
        float *scores
        float *all_scores
        pyllm_sampling_fault fault
        int32_t token, candidate_count
        double next_state

    ctypedef enum pyllm_eval_phase:
        PYLLM_EVAL_ASK

    ctypedef struct pyllm_node:
        const char *name
        int number
        const pyllm_tensor *tensor
        pyllm_layout layout
        int64_t strides[4]
        int64_t rows, row_stride
        void *data
        const int64_t *sequences
        const int32_t *positions
        bool changed

    ctypedef bool pyllm_eval_callback(void *user, pyllm_eval_phase phase, pyllm_node *node) noexcept nogil

    ctypedef struct pyllm_plan_options:
        int32_t max_tokens
        pyllm_tensor **outputs
        int output_count
        int32_t max_outputs
        pyllm_eval_callback *on_eval
        void *user
        bool unfused, timed

    ctypedef struct pyllm_stage:
        int device, tensor_count
        bool is_chain
        double start, end

    ctypedef struct pyllm_step_size:
        int32_t sequences, length, tokens, outputs
        pyllm_cache_type cache_type

    ctypedef struct pyllm_cost:
        double operations[126]
        double bytes

    ctypedef struct pyllm_batch:
        int32_t sequence_count
        pyllm_sequence **sequences
        const int32_t *token_counts
        int32_t output_row_count
        const int32_t *output_rows
        const void **inputs
        void **outputs
        pyllm_sampling **samplings
        bool more_follows
        int32_t mark_count
        const int32_t *marks
        const int64_t *sequence_numbers
        bool unobserved

    ctypedef struct pyllm_hooks:
        bool (*keep_going)(void *user) noexcept nogil
        bool (*before_sampling)(void *user) noexcept nogil
        void *user

    const char *pyllm_last_error()
    const pyllm_layout *pyllm_tensor_layout(const pyllm_tensor *)
    const pyllm_tensor *pyllm_tensor_input(const pyllm_tensor *, int index)
    const char *pyllm_tensor_name(const pyllm_tensor *)
    pyllm_op pyllm_tensor_op(const pyllm_tensor *)
    pyllm_cost pyllm_tensor_cost(const pyllm_tensor *, const pyllm_step_size *)
    const char *pyllm_op_name(pyllm_op)
    const char *pyllm_type_name(pyllm_type)
    pyllm_status pyllm_attention_weights(const pyllm_node *, float *weights, int32_t *width)

    pyllm_status pyllm_cache_create(const pyllm_graph *, pyllm_backend *, pyllm_cache_type, size_t, pyllm_cache **)
    void pyllm_cache_free(pyllm_cache *)
    void pyllm_cache_trim(pyllm_cache *)
    size_t pyllm_cache_used_bytes(const pyllm_cache *)
    bool pyllm_cache_forgets(const pyllm_cache *)
    bool pyllm_cache_has_windows(const pyllm_cache *)
    size_t pyllm_cache_bytes_for(const pyllm_cache *, int32_t length)

    pyllm_status pyllm_sequence_create(pyllm_cache *, pyllm_sequence **)
    pyllm_status pyllm_sequence_fork(const pyllm_sequence *, int32_t length, pyllm_sequence **)
    void pyllm_sequence_free(pyllm_sequence *)
    int32_t pyllm_sequence_length(const pyllm_sequence *)
    pyllm_status pyllm_sequence_swap(pyllm_sequence *, pyllm_sequence *)
    pyllm_status pyllm_sequence_attach(pyllm_sequence *, const pyllm_sequence *source)
    bool pyllm_sequence_can_rewind(const pyllm_sequence *, int32_t length)
    pyllm_status pyllm_sequence_rewind(pyllm_sequence *, int32_t length)
    const pyllm_sequence *pyllm_sequence_source(const pyllm_sequence *)
    size_t pyllm_sequences_bytes(pyllm_sequence **, int count)
    pyllm_status pyllm_sequence_shift(pyllm_sequence *, const pyllm_graph *, int32_t start, int32_t count)

    ctypedef bool pyllm_stream(void *user, void *data, size_t size) noexcept nogil
    pyllm_status pyllm_sequence_save(const pyllm_sequence *, const pyllm_graph *, pyllm_stream *, void *)
    pyllm_status pyllm_sequence_restore(pyllm_sequence *, const pyllm_graph *, int32_t length, pyllm_stream *, void *)

    pyllm_status pyllm_plan_create(const pyllm_graph *, pyllm_backend *, const pyllm_plan_options *, pyllm_plan **)
    void pyllm_plan_free(pyllm_plan *)
    int pyllm_plan_split_count(const pyllm_plan *)
    int pyllm_plan_stage_count(const pyllm_plan *)
    size_t pyllm_plan_buffer_bytes(const pyllm_plan *)
    pyllm_stage pyllm_plan_stage(const pyllm_plan *, int stage)
    const pyllm_tensor *pyllm_plan_tensor(const pyllm_plan *, int stage, int index)
    pyllm_status pyllm_plan_run(pyllm_plan *, const pyllm_batch *, const pyllm_hooks *)

    pyllm_status pyllm_sample(const pyllm_backend *, pyllm_sampling *, const float *, const int32_t *tokens, int32_t)
