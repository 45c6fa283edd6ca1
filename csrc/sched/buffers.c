/* Gives every intermediate tensor and workspace a place. Those whose stages do not overlap share memory. */
#include <string.h>

#include "base/status.h"
#include "graph/ops.h"
#include "sched/plan.h"

/* Far more than any machine has, and small enough that sums of sizes cannot overflow. */
#define MAX_BUFFER_BYTES ((size_t)1 << 56)

struct interval {
    size_t start, end;
    int last_stage;
};

struct allocator {
    struct interval *live; /* by address */
    int count;
    size_t peak;
};

static void expire(struct allocator *allocator, int stage) {
    int kept = 0;
    for (int index = 0; index < allocator->count; index++)
        if (allocator->live[index].last_stage >= stage)
            allocator->live[kept++] = allocator->live[index];
    allocator->count = kept;
}

/* Takes the first gap that fits. */
static size_t place(struct allocator *allocator, size_t bytes, int last_stage) {
    bytes = round_up(bytes, CACHE_LINE);
    size_t start = 0;
    int index = 0;
    for (; index < allocator->count && allocator->live[index].start - start < bytes; index++)
        start = allocator->live[index].end;
    memmove(&allocator->live[index + 1], &allocator->live[index],
            (allocator->count++ - index) * sizeof(struct interval));
    allocator->live[index] = (struct interval){start, start + bytes, last_stage};
    allocator->peak = larger(allocator->peak, start + bytes);
    return start;
}

static size_t stride_of(const pyllm_tensor *node) {
    if (node->device != PYLLM_CPU)
        return row_bytes(node);
    /* Rows a multiple of 4 KiB apart would compete for the same few sets of the cache. */
    size_t bytes = round_up(row_bytes(node), CACHE_LINE);
    return bytes % 1024 ? bytes : bytes + CACHE_LINE;
}

/* A thread's scratch is the kernels' own, then the rows that never leave a stage. Returns its size. */
static size_t assign_scratch(pyllm_plan *plan, const struct stage *stage) {
    size_t used = 0, room = stage->device == PYLLM_CPU ? SIZE_MAX : GPU_SCRATCH_BYTES;
    for (int index = 0; index < stage->count; index++)
        used = larger(used, round_up(stage->kernels[index].scratch_bytes, CACHE_LINE));
    for (int index = 0; stage->kind == OP_BY_ROW && index < stage->count; index++) {
        pyllm_tensor *node = plan->graph->tensors[stage->kernels[index].node->index];
        const struct note *note = &plan->notes[node->index];
        size_t bytes = round_up(stride_of(node), CACHE_LINE);
        if (note->is_output || note->is_observed || note->last_stage > note->stage || bytes > room - used)
            continue;
        node->storage = (struct storage){.in_scratch = true, .scratch_offset = used};
        used += bytes;
    }
    return used;
}

/* Runs twice for each device: to find the size, with a NULL `base`, and then to hand out the addresses. */
static pyllm_status assign_shared(pyllm_plan *plan, int device, struct allocator *allocator, char *base) {
    allocator->count = allocator->peak = 0;
    for (int index = 0; index < plan->graph->count; index++) {
        pyllm_tensor *tensor = plan->graph->tensors[index];
        if (tensor->device != device || !is_copied_weight(tensor))
            continue;
        size_t at = place(allocator, row_bytes(tensor), plan->stage_count);
        tensor->storage.data = base ? base + at : NULL;
    }
    for (int number = 0; number < plan->stage_count; number++) {
        expire(allocator, number);
        for (int index = 0; plan->stages[number].device == device && index < plan->stages[number].count; index++) {
            struct kernel *kernel = &plan->stages[number].kernels[index];
            pyllm_tensor *node = plan->graph->tensors[kernel->node->index];
            const struct note *note = &plan->notes[node->index];
            bool is_shared = !note->is_output && !node->storage.in_scratch;
            size_t stride = stride_of(node);
            size_t rows_at = is_shared ? place(allocator, stride * max_rows(plan, node), note->last_stage) : 0;
            size_t workspace_at = place(allocator, kernel->workspace_bytes, number);
            if (allocator->peak > MAX_BUFFER_BYTES)
                return FAIL_NO_MEMORY("the plan's buffers");
            if (base && is_shared)
                node->storage = (struct storage){base + rows_at, .row_stride = node->layout.rows ? stride : 0};
            if (base)
                kernel->workspace = base + workspace_at;
        }
    }
    return PYLLM_OK;
}

static pyllm_status allocate_buffers(pyllm_plan *plan, int device) {
    size_t bytes = plan->buffer_bytes[device];
    if (device != PYLLM_CPU)
        return gpu->allocate(queue_of(plan, device), larger(bytes, 1), "the buffers of a batch",
                             "lower batch_size, or put fewer layers on it", &plan->buffers[device]);
    if (!(plan->step.scratch = plan->buffers[device] = region_allocate(bytes)))
        return FAIL(PYLLM_OUT_OF_MEMORY, "out of memory: batches of %d tokens need %zu bytes of buffers",
                    plan->max_tokens, bytes);
    return PYLLM_OK;
}

pyllm_status plan_assign_buffers(pyllm_plan *plan) {
    struct allocator allocator = {0};
    PLAN_ALLOCATE(plan, allocator.live, 2 * plan->graph->count);
    bool is_used[PYLLM_MAX_DEVICES] = {[PYLLM_CPU] = true};
    for (const struct stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        size_t scratch = round_up(assign_scratch(plan, stage), 4096);
        if (stage->device == PYLLM_CPU)
            plan->step.scratch_stride = larger(plan->step.scratch_stride, scratch);
        is_used[stage->device] = true;
    }
    EACH_DEVICE(device) {
        if (!is_used[device])
            continue;
        size_t scratch = device == PYLLM_CPU && plan->backend ? plan->step.scratch_stride * plan->backend->threads : 0;
        TRY(assign_shared(plan, device, &allocator, NULL));
        plan->buffer_bytes[device] = scratch + allocator.peak;
        if (plan->backend) {
            TRY(allocate_buffers(plan, device));
            TRY(assign_shared(plan, device, &allocator, plan->buffers[device] + scratch));
        }
    }
    return PYLLM_OK;
}
