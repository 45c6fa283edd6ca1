# The part of pyllm.h that the per-step path uses.
from libc.stdint cimport int32_t, int64_t, uint64_t


cdef extern from "pyllm.h" nogil:
    ctypedef bint bool

    ctypedef enum pyllm_status:
        PYLLM_OK
    ctypedef enum pyllm_type:
        PYLLM_I32
    ctypedef enum pyllm_rows:
        PYLLM_ROWS_NONE
        PYLLM_ROWS_TOKENS

    ctypedef struct pyllm_backend
    ctypedef struct pyllm_graph
    ctypedef struct pyllm_tensor
    ctypedef struct pyllm_cache
    ctypedef struct pyllm_sequence
    ctypedef struct pyllm_plan
    ctypedef struct pyllm_sampler

    ctypedef struct pyllm_layout:
        pyllm_type type
        pyllm_rows rows
        int rank
        int64_t shape[4]

    ctypedef struct pyllm_plan_options:
        int32_t max_tokens
        pyllm_tensor **outputs
        int output_count
        pyllm_tensor **observed
        int observed_count
        bool unfused

    ctypedef struct pyllm_batch:
        int32_t sequence_count
        pyllm_sequence **sequences
        const int32_t *token_counts
        int32_t output_row_count
        const int32_t *output_rows
        const void **inputs
        void **outputs

    ctypedef struct pyllm_hooks:
        bool (*on_eval)(void *user, int index, void *data, int64_t rows) noexcept nogil
        bool (*keep_going)(void *user) noexcept nogil
        void *user

    ctypedef struct pyllm_sampling:
        int32_t top_k
        float top_p
        float min_p
        float temperature
        uint64_t seed

    const char *pyllm_last_error()
    const pyllm_layout *pyllm_tensor_layout(const pyllm_tensor *)

    pyllm_status pyllm_cache_create(const pyllm_graph *, pyllm_type, size_t max_bytes, pyllm_cache **)
    void pyllm_cache_free(pyllm_cache *)
    size_t pyllm_cache_used_bytes(const pyllm_cache *)
    bool pyllm_cache_forgets(const pyllm_cache *)
    size_t pyllm_cache_bytes_for(const pyllm_cache *, int32_t length)

    pyllm_status pyllm_sequence_create(pyllm_cache *, pyllm_sequence **)
    pyllm_status pyllm_sequence_fork(const pyllm_sequence *, pyllm_sequence **)
    void pyllm_sequence_free(pyllm_sequence *)
    int32_t pyllm_sequence_length(const pyllm_sequence *)
    pyllm_status pyllm_sequence_swap(pyllm_sequence *, pyllm_sequence *)
    pyllm_status pyllm_sequence_attach(pyllm_sequence *, const pyllm_sequence *source)
    bool pyllm_sequence_can_rewind(const pyllm_sequence *, int32_t length)
    pyllm_status pyllm_sequence_rewind(pyllm_sequence *, int32_t length)

    pyllm_status pyllm_plan_create(const pyllm_graph *, pyllm_backend *, const pyllm_plan_options *, pyllm_plan **)
    void pyllm_plan_free(pyllm_plan *)
    int pyllm_plan_stage_count(const pyllm_plan *)
    size_t pyllm_plan_buffer_bytes(const pyllm_plan *)
    pyllm_status pyllm_plan_run(pyllm_plan *, const pyllm_batch *, const pyllm_hooks *)

    pyllm_status pyllm_sampler_create(int32_t vocabulary_size, pyllm_sampler **)
    void pyllm_sampler_free(pyllm_sampler *)
    pyllm_status pyllm_sample(pyllm_sampler *, const pyllm_sampling *, const float *logits, uint64_t draw, int32_t *)
