/* Groups a plan's nodes into stages, with a wait for all threads only between stages.
 *
 * This is also the fusion. Any chain of by-row ops becomes one pass over the rows, and independent wide ops (the q, k
 * and v products, say) share their tasks. The kernels are those of the unfused graph, and so are the bits.
 *
 * Nodes move only within their split: a run of them on one device, whose first stage brings in all that it needs. */
#include "base/status.h"
#include "sched/plan.h"

/* On a GPU, sampling has a kernel of its own. */
static enum op_kind kind_of(const pyllm_tensor *tensor) {
    return tensor->op == PYLLM_OP_SAMPLE && tensor->device != PYLLM_CPU ? OP_WIDE : op_table[tensor->op].kind;
}

static bool can_chain(const pyllm_plan *plan, const pyllm_tensor *producer, const pyllm_tensor *reader) {
    return kind_of(producer) == OP_BY_ROW && kind_of(reader) == OP_BY_ROW && !op_table[reader->op].reads_other_rows &&
           producer->layout.rows == reader->layout.rows && !plan->notes[producer->index].is_observed;
}

/* After a split's first, even stages are by-row and odd ones are wide. */
static int earliest_stage(const pyllm_plan *plan, const pyllm_tensor *node, int split_start) {
    if (kind_of(node) == OP_TRANSFER)
        return split_start;
    int stage = split_start + 1;
    EACH_INPUT(index, node) {
        const pyllm_tensor *input = root_of(node->inputs[index]);
        if (kind_of(input) != OP_PASSIVE)
            stage = larger(stage, plan->notes[input->index].stage + !can_chain(plan, input, node));
    }
    return stage + (stage % 2 != (kind_of(node) == OP_WIDE));
}

/* Gives each node a stage, with empty ones in between. Returns how many they are. */
static int draft_stages(pyllm_plan *plan, bool fuse) {
    int count = 0, split_start = 0, device = -1, computing_device = -1;
    for (int index = 0; index < plan->graph->count; index++) {
        const pyllm_tensor *node = plan->graph->tensors[index];
        if (kind_of(node) == OP_PASSIVE)
            continue;
        if (node->device != device)
            split_start = count | 1;
        device = node->device;
        if (kind_of(node) != OP_TRANSFER && device != computing_device) {
            computing_device = device;
            plan->split_count++;
        }
        plan->notes[index].stage = fuse ? earliest_stage(plan, node, split_start) : index;
        count = larger(count, plan->notes[index].stage + 1);
    }
    return count;
}

static pyllm_status resolve(pyllm_plan *plan, struct kernel *kernel) {
    const pyllm_tensor *node = kernel->node;
    if (node->device != PYLLM_CPU)
        TRY(open_queue(&plan->backend->queues, node->device));
    if (kind_of(node) == OP_TRANSFER)
        return PYLLM_OK;
    if (node->device == PYLLM_CPU)
        return plan->backend->interface->resolve(plan->backend, kernel, max_rows(plan, node));
    kernel->workspace_bytes = gpu->workspace_bytes(kernel, max_rows(plan, node));
    return PYLLM_OK;
}

static pyllm_status add_kernel(pyllm_plan *plan, const pyllm_tensor *node, int number) {
    struct stage *stage = &plan->stages[number];
    struct kernel *kernel = &stage->kernels[stage->count++];
    kernel->node = node;
    stage->device = node->device;
    stage->kind = kind_of(node);
    plan->notes[node->index].stage = plan->notes[node->index].last_stage = number;
    EACH_INPUT(index, node) {
        struct note *input = &plan->notes[root_of(node->inputs[index])->index];
        input->last_stage = larger(input->last_stage, number);
    }
    return plan->backend ? resolve(plan, kernel) : PYLLM_OK;
}

pyllm_status plan_assign_stages(pyllm_plan *plan, bool fuse) {
    const pyllm_graph *graph = plan->graph;
    struct {
        int size, number;
    } *drafts;
    int draft_count = draft_stages(plan, fuse);
    PLAN_ALLOCATE(plan, drafts, draft_count);
    for (int index = 0; index < graph->count; index++)
        if (kind_of(graph->tensors[index]) != OP_PASSIVE)
            drafts[plan->notes[index].stage].size++;

    PLAN_ALLOCATE(plan, plan->stages, graph->count);
    for (int draft = 0; draft < draft_count; draft++) {
        if (!drafts[draft].size)
            continue;
        drafts[draft].number = plan->stage_count++;
        PLAN_ALLOCATE(plan, plan->stages[drafts[draft].number].kernels, drafts[draft].size);
    }
    for (int index = 0; index < graph->count; index++)
        if (kind_of(graph->tensors[index]) != OP_PASSIVE)
            TRY(add_kernel(plan, graph->tensors[index], drafts[plan->notes[index].stage].number));
    return PYLLM_OK;
}
