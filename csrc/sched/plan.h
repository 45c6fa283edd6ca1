/* A plan is made in four passes, each in a file of its own: lower, then assign stages, lookahead and buffers. */
#pragma once

#include "graph/backend.h"

/* What the passes know about a tensor of the plan's graph. */
struct note {
    int stage, last_stage; /* where it is computed and where it is last read */
    bool is_output, is_observed;
};

struct pyllm_plan {
    pyllm_backend *backend;
    int32_t max_tokens, max_outputs;
    struct arena arena; /* holds every array below */

    pyllm_graph *graph; /* a lowered copy of what the outputs need */
    struct note *notes;
    pyllm_tensor **outputs, **observed, **inputs; /* an input that nothing needs is NULL */
    int output_count, observed_count, input_count;
    const pyllm_tensor *sampled; /* the result of PYLLM_OP_SAMPLE, if there is one */

    struct stage *stages;
    int stage_count;

    char *buffers;
    size_t buffer_bytes;

    struct step step;
    struct step_sequence *sequences;
    int32_t *positions, *sequence_of;
};

/* Makes `count` zeroed items that live as long as the plan, or returns from the caller. */
#define PLAN_ALLOCATE(plan, items, count)                                                   \
    do {                                                                                    \
        if (!((items) = arena_allocate(&(plan)->arena, (size_t)(count) * sizeof *(items)))) \
            return FAIL_NO_MEMORY("a plan");                                                \
    } while (0)

pyllm_status plan_lower(pyllm_plan *plan, const pyllm_graph *source, const pyllm_plan_options *options);
pyllm_status plan_assign_stages(pyllm_plan *plan, bool fuse);
pyllm_status plan_assign_lookahead(pyllm_plan *plan);
pyllm_status plan_assign_buffers(pyllm_plan *plan);

INLINE int64_t max_rows(const pyllm_plan *plan, const pyllm_tensor *tensor) {
    pyllm_rows rows = tensor->layout.rows;
    return rows == PYLLM_ROWS_NONE ? 1 : rows == PYLLM_ROWS_TOKENS ? plan->max_tokens : plan->max_outputs;
}
