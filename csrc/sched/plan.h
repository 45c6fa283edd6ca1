/* A plan is made in passes, each in a file of its own: lower, assign stages, buffers and lookahead, and set up GPUs. */
#pragma once

#include "graph/backend.h"

/* What the passes know about a tensor of the plan's graph. */
struct note {
    int stage, last_stage; /* where it is computed and where it is last read */
    bool is_output, is_observed;
};

struct pyllm_plan {
    pyllm_backend *backend; /* NULL for a plan that is only measured */
    int32_t max_tokens, max_outputs;
    struct arena arena; /* holds every array below */

    pyllm_graph *graph; /* a lowered copy of what the outputs need */
    struct note *notes;
    pyllm_tensor **outputs, **observed, **inputs; /* an input that nothing needs is NULL */
    int output_count, observed_count, input_count;
    const pyllm_tensor *sampled; /* the result of PYLLM_OP_SAMPLE, if there is one */

    struct stage *stages;
    int stage_count, split_count;

    char *buffers[PYLLM_MAX_DEVICES];
    size_t buffer_bytes[PYLLM_MAX_DEVICES];
    struct program *programs[PYLLM_MAX_DEVICES];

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
pyllm_status plan_set_up_gpus(pyllm_plan *plan);

/* The GPUs' side of a step. */
pyllm_status begin_on_gpus(pyllm_plan *plan);
pyllm_status run_transfers(pyllm_plan *plan, const struct stage *stage);
/* Returns `status`, with its message, or if that is no failure, the first of the GPUs'. */
pyllm_status finish_on_gpus(pyllm_plan *plan, pyllm_status status);

INLINE struct queue *queue_of(const pyllm_plan *plan, int device) { return plan->backend->queues.on[device]; }
INLINE bool runs_on_host(const struct stage *stage) { return !stage->device && stage->kind != OP_TRANSFER; }

/* A weight of floats, of which the plan keeps a copy on a GPU. */
INLINE bool is_copied_weight(const pyllm_tensor *tensor) {
    return tensor->op == PYLLM_OP_WEIGHT && tensor->device != tensor->weight->device;
}

INLINE int64_t max_rows(const pyllm_plan *plan, const pyllm_tensor *tensor) {
    pyllm_rows rows = tensor->layout.rows;
    return rows == PYLLM_ROWS_NONE ? 1 : rows == PYLLM_ROWS_TOKENS ? plan->max_tokens : plan->max_outputs;
}
