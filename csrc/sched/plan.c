#include "sched/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

static pyllm_status build(pyllm_plan *plan, const pyllm_graph *graph, const pyllm_plan_options *options) {
    PLAN_ALLOCATE(plan, plan->sequences, plan->max_tokens);
    PLAN_ALLOCATE(plan, plan->positions, plan->max_tokens);
    PLAN_ALLOCATE(plan, plan->sequence_of, plan->max_tokens);
    PLAN_ALLOCATE(plan, plan->step.states, plan->max_tokens);
    plan->step.sequences = plan->sequences;
    plan->step.positions = plan->positions;
    plan->step.sequence_of = plan->sequence_of;
    TRY(plan_lower(plan, graph, options));
    TRY(plan_assign_stages(plan, !options->unfused));
    TRY(plan_schedule_watches(plan));
    TRY(plan_assign_buffers(plan));
    if (options->timed)
        PLAN_ALLOCATE(plan, plan->times, plan->stage_count);
    if (!plan->backend)
        return PYLLM_OK;
    TRY(plan_assign_lookahead(plan));
    return plan_set_up_gpus(plan);
}

static pyllm_status create(const pyllm_graph *graph, pyllm_backend *backend, const pyllm_plan_options *options,
                           pyllm_plan **result) {
    REQUIRE(options->max_tokens >= 1 && options->max_tokens <= MAX_BATCH_TOKENS,
            "plan: a batch holds from 1 to %d tokens, not %d", MAX_BATCH_TOKENS, options->max_tokens);
    REQUIRE(options->output_count >= 0 && options->max_outputs >= 0, "plan: a count is negative");
    pyllm_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return FAIL_NO_MEMORY("a plan");
    plan->backend = backend;
    plan->on_eval = options->on_eval;
    plan->user = options->user;
    plan->max_tokens = options->max_tokens;
    plan->max_outputs = options->max_outputs ? smaller(options->max_outputs, plan->max_tokens) : plan->max_tokens;
    pyllm_status status = build(plan, graph, options);
    if (status == PYLLM_OK)
        *result = plan;
    else
        pyllm_plan_free(plan);
    return status;
}

pyllm_status pyllm_plan_create(const pyllm_graph *graph, pyllm_backend *backend, const pyllm_plan_options *options,
                               pyllm_plan **plan) {
    REQUIRE(backend, "plan: it needs a backend");
    return create(graph, backend, options, plan);
}

pyllm_status pyllm_plan_measure(const pyllm_graph *graph, const pyllm_plan_options *options,
                                size_t bytes[PYLLM_MAX_DEVICES]) {
    pyllm_plan *plan;
    TRY(create(graph, NULL, options, &plan));
    memcpy(bytes, plan->buffer_bytes, sizeof plan->buffer_bytes);
    pyllm_plan_free(plan);
    return PYLLM_OK;
}

void pyllm_plan_free(pyllm_plan *plan) {
    if (!plan)
        return;
    EACH_GPU(device) {
        if (plan->programs[device])
            gpu->discard(plan->programs[device]);
        if (plan->buffers[device])
            gpu->release(queue_of(plan, device), plan->buffers[device]);
    }
    region_free(plan->buffers[PYLLM_CPU], plan->buffer_bytes[PYLLM_CPU]);
    pyllm_graph_free(plan->graph);
    arena_free(&plan->arena);
    free(plan);
}

int pyllm_plan_split_count(const pyllm_plan *plan) { return plan->split_count; }
int pyllm_plan_stage_count(const pyllm_plan *plan) { return plan->stage_count; }

size_t pyllm_plan_buffer_bytes(const pyllm_plan *plan) {
    size_t bytes = 0;
    EACH_DEVICE(device) { bytes += plan->buffer_bytes[device]; }
    return bytes;
}

pyllm_stage pyllm_plan_stage(const pyllm_plan *plan, int number) {
    if (number < 0 || number >= plan->stage_count)
        return (pyllm_stage){.tensor_count = 0};
    const struct stage *stage = &plan->stages[number];
    const double *times = plan->times ? plan->times[number] : (double[2]){0, 0};
    return (pyllm_stage){stage->device, stage->count, stage->kind == OP_BY_ROW, times[0], times[1]};
}

const pyllm_tensor *pyllm_plan_tensor(const pyllm_plan *plan, int stage, int index) {
    bool exists = index >= 0 && index < pyllm_plan_stage(plan, stage).tensor_count;
    return exists ? plan->stages[stage].kernels[index].node : NULL;
}
