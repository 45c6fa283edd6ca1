/* Groups a plan's nodes into stages, with a wait for all threads only between stages.
 *
 * This is also the fusion. Any chain of by-row ops becomes one pass over the rows, and independent wide ops (the q, k
 * and v products, say) share their tasks. The kernels are those of the unfused graph, and so are the bits. */
#include "base/status.h"
#include "graph/ops.h"
#include "sched/plan.h"

static enum op_kind kind_of(const pyllm_tensor *tensor) { return op_table[tensor->op].kind; }

static bool can_chain(const pyllm_plan *plan, const pyllm_tensor *producer, const pyllm_tensor *reader) {
    return kind_of(producer) == OP_BY_ROW && kind_of(reader) == OP_BY_ROW && !op_table[reader->op].reads_other_rows &&
           producer->layout.rows == reader->layout.rows && !plan->notes[producer->index].is_observed;
}

/* Even stages are by-row and odd ones are wide. */
static int earliest_stage(const pyllm_plan *plan, const pyllm_tensor *node) {
    int stage = 0;
    EACH_INPUT(index, node) {
        const pyllm_tensor *input = root_of(node->inputs[index]);
        if (kind_of(input) != OP_PASSIVE)
            stage = larger(stage, plan->notes[input->index].stage + !can_chain(plan, input, node));
    }
    return stage + (stage % 2 != (kind_of(node) == OP_WIDE));
}

static pyllm_status add_kernel(pyllm_plan *plan, const pyllm_tensor *node, int number) {
    struct stage *stage = &plan->stages[number];
    struct kernel *kernel = &stage->kernels[stage->count++];
    kernel->node = node;
    plan->notes[node->index].stage = plan->notes[node->index].last_stage = number;
    EACH_INPUT(index, node) {
        struct note *input = &plan->notes[root_of(node->inputs[index])->index];
        input->last_stage = larger(input->last_stage, number);
    }
    return plan->backend->interface->resolve(plan->backend, kernel, max_rows(plan, node));
}

pyllm_status plan_assign_stages(pyllm_plan *plan, bool fuse) {
    const pyllm_graph *graph = plan->graph;
    struct {
        int size, number;
    } *drafts; /* the stages, before the empty ones are dropped */
    int draft_count = 2 * graph->count;
    PLAN_ALLOCATE(plan, drafts, draft_count);
    for (int index = 0; index < graph->count; index++) {
        if (kind_of(graph->tensors[index]) == OP_PASSIVE)
            continue;
        plan->notes[index].stage = fuse ? earliest_stage(plan, graph->tensors[index]) : index;
        drafts[plan->notes[index].stage].size++;
    }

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
