#include "graph/graph.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/status.h"
#include "graph/backend.h"
#include "memory/sequence.h"

pyllm_status pyllm_graph_create(pyllm_graph **graph) {
    if (!(*graph = calloc(1, sizeof **graph)))
        return FAIL_NO_MEMORY("a graph");
    (*graph)->memory.block = 1;
    return PYLLM_OK;
}

void pyllm_graph_free(pyllm_graph *graph) {
    if (!graph)
        return;
    arena_free(&graph->arena);
    free(graph->tensors);
    free(graph);
}

int32_t pyllm_graph_block(const pyllm_graph *graph) { return graph->memory.block; }

const pyllm_tensor *pyllm_graph_tensor(const pyllm_graph *graph, int index) {
    return index >= 0 && index < graph->count ? graph->tensors[index] : NULL;
}

pyllm_op pyllm_tensor_op(const pyllm_tensor *tensor) { return tensor->op; }
const pyllm_layout *pyllm_tensor_layout(const pyllm_tensor *tensor) { return &tensor->layout; }
const int64_t *pyllm_tensor_strides(const pyllm_tensor *tensor) { return tensor->strides; }

const pyllm_tensor *pyllm_tensor_input(const pyllm_tensor *tensor, int index) {
    return index >= 0 && index < MAX_INPUTS ? tensor->inputs[index] : NULL;
}

struct description describe(const pyllm_layout *layout) {
    static const char *const rows[] = {"", "tokens", "outputs"};
    struct description result;
    char *end = result.text + sprintf(result.text, "%s [%s", pyllm_type_name(layout->type), rows[layout->rows]);
    for (int axis = 0; axis < layout->rank; axis++)
        end += sprintf(end, "%s%" PRId64, end[-1] == '[' ? "" : ", ", layout->shape[axis]);
    sprintf(end, "]");
    return result;
}

struct description pyllm_describe_bad_index(const pyllm_tensor *node) {
    struct description result;
    snprintf(result.text, sizeof result.text, "%s: an index is outside a weight of %.128s", op_table[node->op].name,
             describe(&node->inputs[0]->layout).text);
    return result;
}

pyllm_status check_has_values(const char *op, const pyllm_tensor *tensor) {
    REQUIRE(tensor->op != PYLLM_OP_CACHE_WRITE, "%s: remembered keys and values can only be attended to", op);
    return PYLLM_OK;
}

pyllm_status check_shape(const char *op, int rank, const int64_t *shape, int64_t max_elements) {
    REQUIRE(rank >= 0 && rank <= PYLLM_MAX_RANK, "%s: a shape has at most %d fixed axes, not %d", op, PYLLM_MAX_RANK,
            rank);
    int64_t room = max_elements;
    for (int axis = 0; axis < rank; room /= shape[axis++]) {
        REQUIRE(shape[axis] >= 1, "%s: an axis cannot have size %" PRId64, op, shape[axis]);
        REQUIRE(shape[axis] <= room, "%s: the shape has more than %" PRId64 " elements", op, max_elements);
    }
    return PYLLM_OK;
}

void set_dense_strides(pyllm_tensor *tensor) {
    for (int axis = 0; axis < tensor->layout.rank; axis++)
        tensor->strides[axis] = product(tensor->layout.shape + axis + 1, tensor->layout.rank - axis - 1);
}

pyllm_status graph_append(pyllm_graph *graph, const pyllm_tensor *tensor, pyllm_tensor **result) {
    pyllm_tensor **tensors = array_reserve(graph->tensors, &graph->capacity, graph->count + 1, sizeof *tensors);
    if (!tensors)
        return FAIL_NO_MEMORY("a graph");
    graph->tensors = tensors;
    pyllm_tensor *added = arena_allocate(&graph->arena, sizeof *added);
    if (!added)
        return FAIL_NO_MEMORY("a graph");
    *added = *tensor;
    added->graph = graph;
    added->index = graph->count++;
    *result = tensors[added->index] = added;
    return PYLLM_OK;
}

pyllm_status graph_apply(pyllm_tensor node, pyllm_tensor **result) {
    const struct op_definition *definition = &op_table[node.op];
    for (int index = 0; index < MAX_INPUTS; index++)
        REQUIRE(node.inputs[index] ? node.inputs[index]->graph == node.inputs[0]->graph
                                   : index >= definition->input_count,
                "%s: the inputs must be tensors of one graph", definition->name);
    bool attends = node.op == PYLLM_OP_ATTENTION || node.op == PYLLM_OP_EXPANDED_ATTENTION;
    EACH_INPUT(index, &node) {
        if (!attends || index != 1)
            TRY(check_has_values(definition->name, node.inputs[index]));
    }
    TRY(definition->infer(&node));
    TRY(check_shape(definition->name, node.layout.rank, node.layout.shape, MAX_ROW_ELEMENTS));
    set_dense_strides(&node);
    place_node(&node);

    pyllm_graph *graph = node.inputs[0]->graph;
    struct memory_layout memory = graph->memory;
    if (definition->claim_memory)
        TRY(definition->claim_memory(&node, &memory));
    TRY(graph_append(graph, &node, result));
    graph->memory = memory;
    graph->device = node.device;
    return PYLLM_OK;
}

pyllm_status pyllm_apply(pyllm_op op, pyllm_tensor *const *inputs, int input_count, const pyllm_op_options *options,
                         pyllm_tensor **result) {
    REQUIRE(op >= PYLLM_OP_COPY && op < PYLLM_OP_COUNT, "op %d cannot be applied directly", op);
    const struct op_definition *definition = &op_table[op];
    REQUIRE(input_count >= definition->input_count &&
                input_count <= definition->input_count + definition->optional_inputs,
            "%s: takes %d inputs, not %d", definition->name, definition->input_count, input_count);
    pyllm_tensor node = {.op = op};
    if (options)
        node.options = *options;
    for (int index = 0; index < input_count; index++)
        node.inputs[index] = inputs[index];
    return graph_apply(node, result);
}

pyllm_status pyllm_input(pyllm_graph *graph, const pyllm_layout *layout, pyllm_tensor **result) {
    REQUIRE(layout->type == PYLLM_F32 || layout->type == PYLLM_I32, "input: the type must be F32 or I32");
    REQUIRE((unsigned)layout->rows <= PYLLM_ROWS_OUTPUTS, "input: unknown kind of rows %d", layout->rows);
    TRY(check_shape("input", layout->rank, layout->shape, MAX_ROW_ELEMENTS));
    pyllm_tensor input = {.op = PYLLM_OP_INPUT, .layout = *layout, .input_number = graph->input_count};
    set_dense_strides(&input);
    TRY(graph_append(graph, &input, result));
    graph->input_count++;
    return PYLLM_OK;
}

pyllm_status pyllm_positions(pyllm_graph *graph, pyllm_tensor **result) {
    pyllm_tensor positions = {.op = PYLLM_OP_POSITIONS, .layout = {.type = PYLLM_I32, .rows = PYLLM_ROWS_TOKENS}};
    return graph_append(graph, &positions, result);
}

pyllm_status pyllm_use_weight(pyllm_graph *graph, const pyllm_weight *weight, pyllm_tensor **result) {
    pyllm_tensor leaf = {.op = PYLLM_OP_WEIGHT, .device = weight->device, .layout = weight->layout, .weight = weight};
    set_dense_strides(&leaf);
    return graph_append(graph, &leaf, result);
}

pyllm_status pyllm_remember(pyllm_tensor *keys, pyllm_tensor *values, const pyllm_memory_options *options,
                            pyllm_tensor **memory) {
    pyllm_tensor node = {.op = PYLLM_OP_CACHE_WRITE, .inputs = {keys, values}, .options.memory = *options};
    return graph_apply(node, memory);
}

pyllm_status pyllm_attend(pyllm_tensor *queries, pyllm_tensor *memory, pyllm_tensor *sinks, pyllm_tensor *bias,
                          const pyllm_score_options *options, pyllm_tensor **result) {
    REQUIRE(memory->op == PYLLM_OP_CACHE_WRITE, "attention: %s is not remembered keys and values",
            describe(&memory->layout).text);
    pyllm_tensor node = {
        .op = PYLLM_OP_ATTENTION, .inputs = {queries, memory, sinks, bias}, .options.scores = *options};
    node.cache_layer = memory->cache_layer;
    if (memory->graph == queries->graph)
        return graph_apply(node, result);

    struct memory_layout *known = &queries->graph->source_memory, *source = &memory->graph->memory;
    REQUIRE(source->pools[node.cache_layer.pool].kept == INT32_MAX,
            "attention: another graph's keys must be remembered without a window or a whole-sequence block");
    REQUIRE(!known->pool_count || layouts_agree(known, source), "attention: a graph can attend to only one other");
    node.inputs[1] = NULL;
    node.cache_layer.is_in_source = true;
    TRY(graph_apply(node, result));
    *known = *source;
    return PYLLM_OK;
}

pyllm_status pyllm_attend_expanded(pyllm_tensor *queries, pyllm_tensor *memory, pyllm_tensor *to_keys,
                                   pyllm_tensor *to_values, float scale, pyllm_tensor **result) {
    pyllm_tensor node = {.op = PYLLM_OP_EXPANDED_ATTENTION,
                         .inputs = {queries, memory, to_keys, to_values},
                         .options.scores.scale = scale};
    return graph_apply(node, result);
}

pyllm_status pyllm_attention(pyllm_tensor *queries, pyllm_tensor *keys, pyllm_tensor *values, float scale,
                             int32_t window, pyllm_tensor **result) {
    pyllm_graph *graph = keys->graph;
    REQUIRE(queries->graph == graph, "attention: the inputs must be tensors of one graph");
    struct memory_layout before = graph->memory;
    pyllm_tensor *memory;
    TRY(pyllm_remember(keys, values, &(pyllm_memory_options){.window = window}, &memory));
    pyllm_status status = pyllm_attend(queries, memory, NULL, NULL, &(pyllm_score_options){.scale = scale}, result);
    if (status != PYLLM_OK) {
        graph->memory = before;
        graph->count--;
    }
    return status;
}

pyllm_status pyllm_cache_create(const pyllm_graph *graph, pyllm_backend *backend, pyllm_cache_type type,
                                size_t max_bytes, pyllm_cache **cache) {
    return cache_create(&graph->memory, backend ? &backend->queues : NULL, type, max_bytes, cache);
}

size_t pyllm_graph_cache_bytes(const pyllm_graph *graph, pyllm_cache_type type, int32_t length, int device) {
    size_t bytes = 0;
    for (int pool = 0; pool <= STATE_POOL && check_device(device) == PYLLM_OK; pool++)
        bytes += pages_needed(&graph->memory, pool, length) * part_bytes(&graph->memory, type, pool, device);
    return bytes;
}

pyllm_status check_idle_sequence(const pyllm_sequence *sequence, const pyllm_graph *graph) {
    REQUIRE(!sequence->in_step, "the sequence is in a step");
    REQUIRE(layouts_agree(&sequence->cache->layout, &graph->memory), "the cache was made for another graph");
    return PYLLM_OK;
}
