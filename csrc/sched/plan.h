/* A plan is made in passes, each in a file of its own: lower, assign stages, buffers and lookahead, and set up GPUs. */
#pragma once

#include "graph/backend.h"

/* What the passes know about a tensor of the plan's graph. */
struct note {
    int stage, last_stage; /* where it is computed and where it is last read */
    bool is_output, is_observed;
};

/* A node that the eval callback or a debugger wants to see. */
struct watch {
    pyllm_node node; /* first, so that a node leads back to its watch */
    const pyllm_plan *plan;
    const pyllm_tensor *named;
    const pyllm_tensor *on_host; /* the plan's form of `node.tensor` */
    /* Likewise, if that is attention: its queries, sinks and bias. */
    const pyllm_tensor *inputs_on_host[MAX_INPUTS];
    int stage;
    bool is_wanted, breaks;
};

struct pyllm_plan {
    pyllm_backend *backend; /* NULL for a plan that is only measured */
    int32_t max_tokens, max_outputs;
    struct arena arena; /* holds every array below */

    pyllm_graph *graph; /* a lowered copy of what the outputs need */
    struct note *notes;
    pyllm_tensor **outputs, **inputs; /* an input that nothing needs is NULL */
    int output_count, input_count;
    const pyllm_tensor *sampled; /* the result of PYLLM_OP_SAMPLE, if there is one */

    struct stage *stages;
    int stage_count, split_count;
    double (*times)[2]; /* when each stage began and ended, if the plan is timed */

    pyllm_eval_callback *on_eval;
    void *user;
    struct watch *watches; /* in the order of their stages */
    int watch_count;
    struct row_labels {
        int64_t *sequences;
        int32_t *positions;
    } labels[PYLLM_ROWS_OUTPUTS + 1];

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

/* Before lowering, and after the stages are assigned. */
pyllm_status plan_choose_watches(pyllm_plan *plan, const pyllm_graph *source, const bool *is_needed);
pyllm_status plan_schedule_watches(pyllm_plan *plan);

void label_rows(pyllm_plan *plan, const pyllm_batch *batch);
pyllm_status show_watch(const pyllm_plan *plan, const struct watch *watch);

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
