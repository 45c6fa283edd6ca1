/* Copies what a plan needs of a graph, and adds the transfers, copies and roundings that its kernels expect. */
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "sched/plan.h"

/* What became of a tensor of the source graph. Each form is made once, for all who read it. */
struct forms {
    bool is_observed;
    /* What the next transfer starts from. If each GPU gets a tensor from the one before, none waits for any but its
     * neighbours, and consecutive steps can overlap. */
    pyllm_tensor *latest;
    struct local_forms {
        pyllm_tensor *same, *dense, *rounded[PYLLM_A8_256 - PYLLM_A8_32 + 1];
    } on[PYLLM_MAX_DEVICES];
};

struct lowering {
    pyllm_plan *plan;
    struct forms *forms; /* these two are for each tensor of the source graph */
    bool *is_needed;
};

static pyllm_status same_form(struct lowering *lowering, const pyllm_tensor *tensor, int device,
                              pyllm_tensor **result) {
    struct forms *forms = &lowering->forms[tensor->index];
    if ((*result = forms->on[device].same))
        return PYLLM_OK;
    pyllm_tensor node = *tensor;
    if (tensor->op == PYLLM_OP_VIEW) {
        TRY(same_form(lowering, tensor->inputs[0], device, &node.inputs[0]));
    } else if (tensor->op == PYLLM_OP_WEIGHT) {
        REQUIRE(node.weight->data || !lowering->plan->backend, "plan: a weight of %s has no data",
                describe(&node.layout).text);
        node.storage.data = (char *)node.weight->data;
    } else {
        pyllm_tensor *on_host = forms->on[PYLLM_CPU].same;
        node = (pyllm_tensor){.op = PYLLM_OP_TRANSFER, .inputs = {on_host ?: forms->latest}, .layout = tensor->layout};
        set_dense_strides(&node);
    }
    node.device = device;
    TRY(graph_append(lowering->plan->graph, &node, result));
    forms->latest = forms->on[device].same = *result;
    return PYLLM_OK;
}

static pyllm_status derive(pyllm_op op, pyllm_tensor *input, pyllm_type type, pyllm_tensor **result) {
    input->graph->device = input->device;
    return graph_apply((pyllm_tensor){.op = op, .inputs = {input}, .layout.type = type}, result);
}

static pyllm_status dense_form(struct local_forms *forms, pyllm_type type, pyllm_tensor **result) {
    if (is_dense(forms->same))
        forms->dense = forms->same;
    else if (!forms->dense)
        TRY(derive(PYLLM_OP_COPY, forms->same, type, &forms->dense));

    pyllm_tensor **form = type >= PYLLM_A8_32 ? &forms->rounded[type - PYLLM_A8_32] : &forms->dense;
    if (!*form)
        TRY(derive(PYLLM_OP_ROUND, forms->dense, type, form));
    *result = *form;
    return PYLLM_OK;
}

/* Any op but a product or a look-up reads a weight as an array of floats. */
static pyllm_status check_plain(const pyllm_tensor *tensor, const char *reader) {
    TRY(check_shape(reader, tensor->layout.rank, tensor->layout.shape, MAX_ROW_ELEMENTS));
    const pyllm_tensor *root = root_of(tensor);
    if (root->op == PYLLM_OP_WEIGHT)
        REQUIRE(!root->weight->panel_height && !root->weight->device &&
                    (uintptr_t)root->weight->data % sizeof(float) == 0,
                "%s: cannot read a packed or misaligned weight of %s", reader, describe(&root->layout).text);
    return PYLLM_OK;
}

static pyllm_status lower_input(struct lowering *lowering, const pyllm_tensor *node, int index, pyllm_tensor **result) {
    const struct op_definition *definition = &op_table[node->op];
    const pyllm_tensor *input = node->inputs[index];
    if (is_matrix_input(node, index))
        REQUIRE(input->weight->device == node->device, "%s: a weight of %s is on device %d, and the op on device %d",
                definition->name, describe(&input->layout).text, input->weight->device, node->device);
    else
        TRY(check_plain(input, definition->name));
    TRY(same_form(lowering, input, node->device, result));
    if (definition->any_strides)
        return PYLLM_OK;
    bool is_multiplied = is_matrix_input(node, 0) && definition->kind == OP_WIDE && index == 1;
    pyllm_type type = is_multiplied ? activation_type(node->inputs[0]->layout.type) : input->layout.type;
    return dense_form(&lowering->forms[input->index].on[node->device], type, result);
}

/* Attention's weights are computed from its inputs, so those come along. */
static pyllm_status bring_to_host(struct lowering *lowering, const pyllm_tensor *tensor) {
    pyllm_tensor *inputs[MAX_INPUTS] = {NULL}, *on_host;
    EACH_INPUT(index, tensor) {
        if (tensor->op == PYLLM_OP_ATTENTION && tensor->inputs[index]->op != PYLLM_OP_CACHE_WRITE)
            TRY(same_form(lowering, tensor->inputs[index], PYLLM_CPU, &inputs[index]));
    }
    TRY(same_form(lowering, tensor, PYLLM_CPU, &on_host));
    /* A callback may change what it is shown, so whoever reads that gets it back from the host. */
    if (tensor->device != PYLLM_CPU)
        lowering->forms[tensor->index].on[tensor->device].same = NULL;
    const pyllm_plan *plan = lowering->plan;
    for (struct watch *watch = plan->watches; watch < plan->watches + plan->watch_count; watch++) {
        if (watch->node.tensor == tensor) {
            watch->on_host = on_host;
            memcpy(watch->inputs_on_host, inputs, sizeof inputs);
        }
    }
    return PYLLM_OK;
}

static pyllm_status lower_tensor(struct lowering *lowering, const pyllm_tensor *tensor) {
    pyllm_plan *plan = lowering->plan;
    struct forms *forms = &lowering->forms[tensor->index];
    pyllm_tensor node = *tensor;
    EACH_INPUT(index, tensor) { TRY(lower_input(lowering, tensor, index, &node.inputs[index])); }
    if (node.op == PYLLM_OP_POSITIONS)
        node.storage = (struct storage){(char *)plan->positions, .row_stride = sizeof *plan->positions};
    TRY(graph_append(plan->graph, &node, &forms->latest));
    forms->on[node.device].same = forms->latest;
    if (node.op == PYLLM_OP_INPUT)
        plan->inputs[node.input_number] = forms->latest;
    if (node.op == PYLLM_OP_SAMPLE) {
        REQUIRE(!plan->sampled, "plan: a row has one chain of samplers, so a plan can sample only once");
        plan->sampled = forms->latest;
    }
    return forms->is_observed ? bring_to_host(lowering, tensor) : PYLLM_OK;
}

/* Adds all that the needed tensors are computed from. */
static void mark_inputs(const pyllm_graph *source, bool *is_needed) {
    for (int index = source->count - 1; index >= 0; index--) {
        const pyllm_tensor *tensor = source->tensors[index];
        is_needed[index] |= op_table[tensor->op].claim_memory != NULL;
        EACH_INPUT(number, tensor) { is_needed[tensor->inputs[number]->index] |= is_needed[index]; }
    }
}

static pyllm_status mark_needed(struct lowering *lowering, const pyllm_graph *source, pyllm_tensor *const *outputs) {
    pyllm_plan *plan = lowering->plan;
    for (int number = 0; number < plan->output_count; number++) {
        REQUIRE(outputs[number] && outputs[number]->graph == source, "plan: a tensor belongs to another graph");
        lowering->is_needed[outputs[number]->index] = true;
    }
    mark_inputs(source, lowering->is_needed);
    TRY(plan_choose_watches(plan, source, lowering->is_needed));
    for (int number = 0; number < plan->watch_count; number++) {
        int index = plan->watches[number].node.tensor->index;
        lowering->is_needed[index] = lowering->forms[index].is_observed = true;
    }
    mark_inputs(source, lowering->is_needed);
    return PYLLM_OK;
}

/* An output is computed straight into the caller's buffer, unless nothing computes it or it has a buffer already. */
static pyllm_status lower_output(struct lowering *lowering, int number, const pyllm_tensor *source) {
    pyllm_tensor **outputs = lowering->plan->outputs;
    TRY(check_has_values("plan", source));
    TRY(check_plain(source, "plan"));
    TRY(same_form(lowering, source, PYLLM_CPU, &outputs[number]));
    bool needs_copy = op_table[outputs[number]->op].kind == OP_PASSIVE;
    for (int earlier = 0; earlier < number; earlier++)
        needs_copy |= outputs[earlier] == outputs[number];
    return needs_copy ? derive(PYLLM_OP_COPY, outputs[number], source->layout.type, &outputs[number]) : PYLLM_OK;
}

static pyllm_status lower(struct lowering *lowering, const pyllm_graph *source, pyllm_tensor *const *outputs) {
    TRY(mark_needed(lowering, source, outputs));
    for (int index = 0; index < source->count; index++) {
        pyllm_op op = source->tensors[index]->op;
        bool is_made_where_read = op == PYLLM_OP_VIEW || op == PYLLM_OP_WEIGHT;
        if (lowering->is_needed[index] && !is_made_where_read)
            TRY(lower_tensor(lowering, source->tensors[index]));
    }
    for (int number = 0; number < lowering->plan->output_count; number++)
        TRY(lower_output(lowering, number, outputs[number]));
    return PYLLM_OK;
}

pyllm_status plan_lower(pyllm_plan *plan, const pyllm_graph *source, const pyllm_plan_options *options) {
    PLAN_ALLOCATE(plan, plan->inputs, plan->input_count = source->input_count);
    PLAN_ALLOCATE(plan, plan->outputs, plan->output_count = options->output_count);
    TRY(pyllm_graph_create(&plan->graph));
    plan->graph->memory = source->memory;
    plan->graph->source_memory = source->source_memory;

    struct lowering lowering = {plan, calloc(source->count + 1, sizeof(struct forms)),
                                calloc(source->count + 1, sizeof(bool))};
    pyllm_status status =
        lowering.forms && lowering.is_needed ? lower(&lowering, source, options->outputs) : FAIL_NO_MEMORY("a plan");
    free(lowering.forms);
    free(lowering.is_needed);
    TRY(status);

    PLAN_ALLOCATE(plan, plan->notes, plan->graph->count);
    for (int number = 0; number < plan->output_count; number++)
        plan->notes[plan->outputs[number]->index].is_output = true;
    for (int number = 0; number < plan->watch_count; number++)
        plan->notes[plan->watches[number].on_host->index].is_observed = true;
    return PYLLM_OK;
}
