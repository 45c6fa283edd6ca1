/* Copies what a plan needs of a graph, and adds the copies and roundings that its kernels expect. */
#include "base/status.h"
#include "graph/ops.h"
#include "sched/plan.h"

/* What became of a tensor of the source graph. Each form is made once, for all who read it. */
struct forms {
    bool needed;
    pyllm_tensor *same, *dense, *rounded[PYLLM_A8_256 - PYLLM_A8_32 + 1];
};

static pyllm_status copy_of(pyllm_tensor *tensor, pyllm_tensor **copy) {
    return pyllm_apply(PYLLM_OP_COPY, &tensor, 1, NULL, copy);
}

static pyllm_status dense_form(struct forms *forms, pyllm_type type, pyllm_tensor **result) {
    if (is_dense(forms->same))
        forms->dense = forms->same;
    else if (!forms->dense)
        TRY(copy_of(forms->same, &forms->dense));

    pyllm_tensor **form = type >= PYLLM_A8_32 ? &forms->rounded[type - PYLLM_A8_32] : &forms->dense;
    if (!*form) {
        pyllm_tensor round = {.op = PYLLM_OP_ROUND, .inputs = {forms->dense}, .layout.type = type};
        TRY(graph_apply(round, form));
    }
    *result = *form;
    return PYLLM_OK;
}

/* Any op but a product or a look-up reads a weight as an array of floats. */
static pyllm_status check_plain(const pyllm_tensor *tensor, const char *reader) {
    TRY(check_shape(reader, tensor->layout.rank, tensor->layout.shape, MAX_ROW_ELEMENTS));
    if (tensor->op == PYLLM_OP_WEIGHT)
        REQUIRE(!tensor->weight->panel_height && (uintptr_t)tensor->weight->data % sizeof(float) == 0,
                "%s: cannot read a packed or misaligned weight of %s", reader, describe(&tensor->layout).text);
    return PYLLM_OK;
}

static pyllm_status lower_tensor(pyllm_plan *plan, const pyllm_tensor *tensor, struct forms *forms) {
    const struct op_definition *definition = &op_table[tensor->op];
    pyllm_tensor node = *tensor;
    EACH_INPUT(index, tensor) {
        const pyllm_tensor *input = tensor->inputs[index];
        if (!is_matrix_input(tensor, index))
            TRY(check_plain(input, definition->name));
        bool is_multiplied = is_matrix_input(tensor, 0) && definition->kind == OP_WIDE && index == 1;
        pyllm_type type = is_multiplied ? activation_type(tensor->inputs[0]->layout.type) : input->layout.type;
        node.inputs[index] = forms[input->index].same;
        if (!definition->any_strides)
            TRY(dense_form(&forms[input->index], type, &node.inputs[index]));
    }
    if (node.op == PYLLM_OP_WEIGHT) {
        REQUIRE(node.weight->data, "plan: a weight of %s has no data", describe(&node.layout).text);
        node.storage.data = (char *)node.weight->data;
    }
    if (node.op == PYLLM_OP_POSITIONS)
        node.storage = (struct storage){(char *)plan->positions, .row_stride = sizeof *plan->positions};
    TRY(graph_append(plan->graph, &node, &forms[tensor->index].same));
    if (node.op == PYLLM_OP_INPUT)
        plan->inputs[node.input_number] = forms[tensor->index].same;
    if (node.op == PYLLM_OP_SAMPLE) {
        REQUIRE(!plan->sampled, "plan: a row has one chain of samplers, so a plan can sample only once");
        plan->sampled = forms[tensor->index].same;
    }
    return PYLLM_OK;
}

static pyllm_status mark_needed(const pyllm_graph *source, pyllm_tensor *const *tensors, int count,
                                struct forms *forms) {
    for (int index = 0; index < count; index++) {
        REQUIRE(tensors[index] && tensors[index]->graph == source, "plan: a tensor belongs to another graph");
        forms[tensors[index]->index].needed = true;
    }
    return PYLLM_OK;
}

/* An output is computed straight into the caller's buffer, unless nothing computes it or it has a buffer already. */
static pyllm_status lower_output(pyllm_plan *plan, int number, pyllm_tensor *tensor) {
    bool needs_copy = op_table[tensor->op].kind == OP_PASSIVE;
    for (int earlier = 0; earlier < number; earlier++)
        needs_copy |= plan->outputs[earlier] == tensor;
    plan->outputs[number] = tensor;
    TRY(check_plain(tensor, "plan"));
    return needs_copy ? copy_of(tensor, &plan->outputs[number]) : PYLLM_OK;
}

pyllm_status plan_lower(pyllm_plan *plan, const pyllm_graph *source, const pyllm_plan_options *options) {
    struct forms *forms;
    PLAN_ALLOCATE(plan, forms, source->count);
    PLAN_ALLOCATE(plan, plan->inputs, plan->input_count = source->input_count);
    PLAN_ALLOCATE(plan, plan->outputs, plan->output_count = options->output_count);
    PLAN_ALLOCATE(plan, plan->observed, plan->observed_count = options->observed_count);
    TRY(pyllm_graph_create(&plan->graph));
    plan->graph->memory = source->memory;
    plan->graph->source_memory = source->source_memory;

    TRY(mark_needed(source, options->outputs, options->output_count, forms));
    TRY(mark_needed(source, options->observed, options->observed_count, forms));
    for (int index = source->count - 1; index >= 0; index--) {
        const pyllm_tensor *tensor = source->tensors[index];
        forms[index].needed |= op_table[tensor->op].claim_memory != NULL;
        EACH_INPUT(number, tensor) { forms[tensor->inputs[number]->index].needed |= forms[index].needed; }
    }
    for (int index = 0; index < source->count; index++)
        if (forms[index].needed)
            TRY(lower_tensor(plan, source->tensors[index], forms));
    for (int number = 0; number < plan->output_count; number++)
        TRY(lower_output(plan, number, forms[options->outputs[number]->index].same));

    PLAN_ALLOCATE(plan, plan->notes, plan->graph->count);
    for (int number = 0; number < plan->output_count; number++)
        plan->notes[plan->outputs[number]->index].is_output = true;
    for (int number = 0; number < plan->observed_count; number++) {
        pyllm_tensor *tensor = plan->observed[number] = forms[options->observed[number]->index].same;
        REQUIRE(op_table[tensor->op].kind != OP_PASSIVE, "plan: nothing computes this %s; observe a copy of it",
                op_table[tensor->op].name);
        plan->notes[tensor->index].is_observed = true;
    }
    return PYLLM_OK;
}
