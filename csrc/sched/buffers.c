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

static bool stays_in_chain(const pyllm_tensor *node, const struct note *note) {
    return op_table[node->op].kind == OP_BY_ROW && note->last_stage == note->stage && !note->is_observed;
}

/* Rows a multiple of 4 KiB apart would compete for the same few sets of the cache. */
static size_t padded_row_bytes(const pyllm_tensor *node) {
    size_t bytes = round_up(row_bytes(node), CACHE_LINE);
    return bytes % 1024 ? bytes : bytes + CACHE_LINE;
}

/* A thread's scratch is the kernels' own, then the rows that never leave a stage. Returns its size. */
static size_t assign_scratch(pyllm_plan *plan) {
    size_t total = 0;
    for (const struct stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        size_t used = 0;
        for (int index = 0; index < stage->count; index++)
            used = larger(used, round_up(stage->kernels[index].scratch_bytes, CACHE_LINE));
        for (int index = 0; index < stage->count; index++) {
            pyllm_tensor *node = plan->graph->tensors[stage->kernels[index].node->index];
            const struct note *note = &plan->notes[node->index];
            if (note->is_output || !stays_in_chain(node, note))
                continue;
            node->storage = (struct storage){.in_scratch = true, .scratch_offset = used};
            used += padded_row_bytes(node);
        }
        total = larger(total, used);
    }
    return round_up(total, 4096);
}

/* Runs twice: to find the size, with a NULL `base`, and then to hand out the addresses. */
static pyllm_status assign_shared(pyllm_plan *plan, struct allocator *allocator, char *base) {
    allocator->count = 0;
    for (int number = 0; number < plan->stage_count; number++) {
        expire(allocator, number);
        for (int index = 0; index < plan->stages[number].count; index++) {
            struct kernel *kernel = &plan->stages[number].kernels[index];
            pyllm_tensor *node = plan->graph->tensors[kernel->node->index];
            const struct note *note = &plan->notes[node->index];
            bool is_shared = !note->is_output && !node->storage.in_scratch;
            size_t stride = note->is_observed ? row_bytes(node) : padded_row_bytes(node);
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

pyllm_status plan_assign_buffers(pyllm_plan *plan) {
    struct allocator allocator = {0};
    PLAN_ALLOCATE(plan, allocator.live, 2 * plan->graph->count);
    plan->step.scratch_stride = assign_scratch(plan);
    size_t scratch_bytes = plan->step.scratch_stride * plan->backend->threads;
    TRY(assign_shared(plan, &allocator, NULL));

    plan->buffer_bytes = scratch_bytes + allocator.peak;
    if (!(plan->buffers = region_allocate(plan->buffer_bytes)))
        return FAIL(PYLLM_OUT_OF_MEMORY, "out of memory: batches of %d tokens need %zu bytes of buffers",
                    plan->max_tokens, plan->buffer_bytes);
    plan->step.scratch = plan->buffers;
    return assign_shared(plan, &allocator, plan->buffers + scratch_bytes);
}
