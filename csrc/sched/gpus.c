/* Sets a plan up on its GPUs, and moves tensors between devices. */
#include <stdio.h>

#include "base/status.h"
#include "sched/plan.h"

pyllm_status plan_set_up_gpus(pyllm_plan *plan) {
    for (int index = 0; index < plan->graph->count; index++) {
        const pyllm_tensor *tensor = plan->graph->tensors[index];
        if (is_copied_weight(tensor))
            TRY(gpu->upload(queue_of(plan, tensor->device), tensor->storage.data,
                            (struct host_rows){(char *)tensor->weight->data, row_bytes(tensor), .count = 1}));
    }
    EACH_GPU(device) {
        if (plan->buffers[device])
            TRY(gpu->compile(queue_of(plan, device), plan->stages, plan->stage_count, &plan->programs[device]));
    }
    return PYLLM_OK;
}

pyllm_status begin_on_gpus(pyllm_plan *plan) {
    EACH_GPU(device) {
        if (plan->programs[device])
            TRY(gpu->begin_step(plan->programs[device], &plan->step));
    }
    return PYLLM_OK;
}

static pyllm_status transfer(pyllm_plan *plan, const pyllm_tensor *to, const pyllm_tensor *from, int64_t rows) {
    const struct storage *target = &to->storage, *source = &from->storage;
    if (from->device == PYLLM_CPU)
        return gpu->upload(queue_of(plan, to->device), target->data,
                           (struct host_rows){source->data, row_bytes(to), source->row_stride, rows});
    if (to->device == PYLLM_CPU)
        return gpu->download(queue_of(plan, from->device),
                             (struct host_rows){target->data, row_bytes(to), target->row_stride, rows}, source->data);
    return gpu->copy(queue_of(plan, to->device), target->data, queue_of(plan, from->device), source->data,
                     rows * row_bytes(to));
}

pyllm_status run_transfers(pyllm_plan *plan, const struct stage *stage) {
    bool is_awaited[PYLLM_MAX_DEVICES] = {false};
    for (int index = 0; index < stage->count; index++) {
        const pyllm_tensor *node = stage->kernels[index].node;
        int64_t rows = row_count(node, &plan->step);
        if (rows)
            TRY(transfer(plan, node, node->inputs[0], rows));
        is_awaited[node->inputs[0]->device] |= rows && node->device == PYLLM_CPU;
    }
    EACH_GPU(device) {
        if (is_awaited[device])
            TRY(gpu->finish(queue_of(plan, device)));
    }
    return PYLLM_OK;
}

/* All of the backend's, because an earlier step of another plan may have left work on them. */
pyllm_status finish_on_gpus(pyllm_plan *plan, pyllm_status status) {
    EACH_GPU(device) {
        if (!queue_of(plan, device))
            continue;
        if (status == PYLLM_OK) {
            status = gpu->finish(queue_of(plan, device));
            continue;
        }
        char cause[LONGEST_MESSAGE];
        snprintf(cause, sizeof cause, "%s", pyllm_last_error());
        gpu->finish(queue_of(plan, device));
        pyllm_set_error("%s", cause);
    }
    return status;
}
