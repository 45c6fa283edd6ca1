/* Eval callbacks: asks which nodes are wanted, and shows each as soon as its stage has run. */
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "base/status.h"
#include "sched/plan.h"

static bool can_watch(const pyllm_tensor *tensor, bool is_needed) {
    if (op_table[tensor->op].kind == OP_PASSIVE)
        return tensor->name;
    return tensor->op != PYLLM_OP_CACHE_WRITE && (is_needed || tensor->name);
}

pyllm_status plan_choose_watches(pyllm_plan *plan, const pyllm_graph *source, const bool *is_needed) {
    const char *break_at = getenv("PYLLM_BREAK_AT");
    if (!plan->on_eval && !break_at)
        return PYLLM_OK;
    PLAN_ALLOCATE(plan, plan->watches, source->count);
    for (int index = 0, wanted = 0; index < source->count; index++) {
        const pyllm_tensor *tensor = source->tensors[index];
        if (!can_watch(tensor, is_needed[index]))
            continue;
        pyllm_node node = {tensor->name ?: op_table[tensor->op].name, wanted, root_of(tensor),
                           .layout = tensor->layout};
        memcpy(node.strides, tensor->strides, sizeof node.strides);
        struct watch watch = {node, plan, .named = tensor};
        watch.breaks = break_at && matches_pattern(node.name, break_at);
        wanted += watch.is_wanted = plan->on_eval && plan->on_eval(plan->user, PYLLM_EVAL_ASK, &node);
        if (watch.is_wanted || watch.breaks)
            plan->watches[plan->watch_count++] = watch;
    }
    return PYLLM_OK;
}

static int compare_watches(const void *first, const void *second) {
    const struct watch *a = first, *b = second;
    return a->stage - b->stage ?: a->named->index - b->named->index;
}

pyllm_status plan_schedule_watches(pyllm_plan *plan) {
    if (!plan->watch_count)
        return PYLLM_OK;
    for (struct watch *watch = plan->watches; watch < plan->watches + plan->watch_count; watch++) {
        watch->stage = plan->notes[watch->on_host->index].stage;
        for (int index = 0; index < MAX_INPUTS; index++) {
            const pyllm_tensor *input = watch->inputs_on_host[index];
            struct note *note = input ? &plan->notes[root_of(input)->index] : NULL;
            if (note)
                note->last_stage = larger(note->last_stage, watch->stage);
        }
    }
    qsort(plan->watches, plan->watch_count, sizeof *plan->watches, compare_watches);
    for (pyllm_rows rows = PYLLM_ROWS_TOKENS; rows <= PYLLM_ROWS_OUTPUTS; rows++) {
        PLAN_ALLOCATE(plan, plan->labels[rows].sequences, plan->max_tokens);
        PLAN_ALLOCATE(plan, plan->labels[rows].positions, plan->max_tokens);
    }
    return PYLLM_OK;
}

void label_rows(pyllm_plan *plan, const pyllm_batch *batch) {
    for (pyllm_rows rows = PYLLM_ROWS_TOKENS; rows <= PYLLM_ROWS_OUTPUTS; rows++) {
        for (int64_t row = 0; row < plan->step.row_counts[rows]; row++) {
            int32_t token = rows == PYLLM_ROWS_TOKENS ? row : batch->output_rows[row], index = plan->sequence_of[token];
            plan->labels[rows].sequences[row] = batch->sequence_numbers ? batch->sequence_numbers[index] : index;
            plan->labels[rows].positions[row] = plan->positions[token];
        }
    }
}

pyllm_status show_watch(const pyllm_plan *plan, const struct watch *watch) {
    struct watch shown = *watch; /* whatever a callback does to it, the next step starts afresh */
    pyllm_node *node = &shown.node;
    if (!(node->rows = row_count(watch->on_host, &plan->step)))
        return PYLLM_OK;
    int64_t offset = watch->named->op == PYLLM_OP_VIEW ? watch->named->view_offset : 0;
    node->data = (float *)watch->on_host->storage.data + offset;
    node->row_stride = watch->on_host->storage.row_stride / sizeof(float);
    node->sequences = plan->labels[node->layout.rows].sequences;
    node->positions = plan->labels[node->layout.rows].positions;
    if (watch->breaks)
        pyllm_breakpoint(node->name, node);
    if (watch->is_wanted && !plan->on_eval(plan->user, PYLLM_EVAL_SHOW, node))
        return FAIL(PYLLM_CANCELLED, "an eval callback stopped the step at %s", watch->node.name);
    return PYLLM_OK;
}
