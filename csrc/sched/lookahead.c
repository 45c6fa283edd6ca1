/* Tells each wide stage what the stages after it will read, so that it can be fetched early. */
#include "base/status.h"
#include "graph/ops.h"
#include "sched/plan.h"

/* The hardware's prefetcher takes over on a longer weight. */
enum { MOST_WEIGHT_BYTES = 4 << 10 };

struct lines {
    const void **list; /* NULL to only count them */
    int count;
};

static void add_lines(struct lines *lines, const void *start, size_t bytes) {
    uintptr_t line = (uintptr_t)start / CACHE_LINE * CACHE_LINE;
    for (; line < (uintptr_t)start + bytes; line += CACHE_LINE, lines->count++)
        if (lines->list)
            lines->list[lines->count] = (const void *)line;
}

static void add_stage(struct lines *lines, const struct stage *stage) {
    add_lines(lines, stage, sizeof *stage);
    add_lines(lines, stage->kernels, stage->count * sizeof *stage->kernels);
    for (const struct kernel *kernel = stage->kernels; kernel < stage->kernels + stage->count; kernel++) {
        add_lines(lines, kernel->node, sizeof *kernel->node);
        EACH_INPUT(index, kernel->node) {
            const pyllm_tensor *input = kernel->node->inputs[index];
            if (op_table[input->op].kind == OP_PASSIVE) /* the others have just been computed */
                add_lines(lines, input, sizeof *input);
            if (is_matrix_input(kernel->node, index))
                add_lines(lines, input->weight, sizeof *input->weight);
            else if (input->op == PYLLM_OP_WEIGHT)
                add_lines(lines, input->weight->data, smaller(row_bytes(input), MOST_WEIGHT_BYTES));
        }
    }
}

static struct lines following_lines(const pyllm_plan *plan, int number, const void **list) {
    struct lines lines = {list, 0};
    while (++number < plan->stage_count && runs_on_host(&plan->stages[number])) {
        add_stage(&lines, &plan->stages[number]);
        if (!plan->stages[number].kernels[0].compute_row)
            break;
    }
    return lines;
}

static bool repeats_reads(const struct stage *stage) {
    for (int index = 0; index < stage->count; index++)
        if (stage->kernels[index].first_read)
            return true;
    return false;
}

pyllm_status plan_assign_lookahead(pyllm_plan *plan) {
    struct stage *first = NULL, *latest = NULL;
    for (int number = 0; number < plan->stage_count; number++) {
        struct stage *stage = &plan->stages[number];
        if (!runs_on_host(stage) || stage->kernels[0].compute_row)
            continue;
        PLAN_ALLOCATE(plan, stage->descriptions, following_lines(plan, number, NULL).count);
        stage->description_count = following_lines(plan, number, stage->descriptions).count;
        if (!repeats_reads(stage))
            continue;
        PLAN_ALLOCATE(plan, stage->first_reads, plan->backend->threads);
        first = first ? first : stage;
        if (latest)
            latest->next_reads = stage->first_reads;
        latest = stage;
        stage->next_reads = first->first_reads; /* the last looks ahead to the next step */
    }
    return PYLLM_OK;
}
