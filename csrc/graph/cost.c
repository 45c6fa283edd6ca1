/* Counts a step's work, so that its speed can be set against the machine's ceilings. */
#include <math.h>

#include "graph/scan.h"
#include "memory/sequence.h"
#include "memory/sheet.h"

static double rows_of(const pyllm_tensor *node, const pyllm_step_size *step) {
    if (node->layout.rows == PYLLM_ROWS_NONE)
        return 1;
    return (double)step->sequences * (node->layout.rows == PYLLM_ROWS_TOKENS ? step->tokens : step->outputs);
}

static void add_product(pyllm_cost *cost, const pyllm_tensor *node, const pyllm_step_size *step) {
    const pyllm_weight *weight = node->inputs[0]->weight;
    double vectors = rows_of(node, step) * row_vectors(node);
    cost->operations[weight->layout.type] += 2 * vectors * weight->rows * weight->columns;
    cost->bytes +=
        fmin(vectors, weight->matrices) * weight->rows * pyllm_row_bytes(weight->layout.type, weight->columns);
}

static void add_attention(pyllm_cost *cost, const pyllm_tensor *node, const pyllm_step_size *step) {
    const struct cache_layer *layer = &node->cache_layer;
    int64_t end = (int64_t)step->length + step->tokens;
    double pairs = 0;
    for (int64_t position = step->length; position < end; position++) {
        struct range visible = visible_from(layer, position, 0, end);
        pairs += visible.end - visible.first;
    }
    double positions = end - visible_from(layer, step->length, 0, end).first;
    int64_t cached = vector_bytes(sheet_of(layer, step->cache_type, 0, false)) +
                     !layer->is_latent * vector_bytes(sheet_of(layer, step->cache_type, 0, true));
    double products = pairs * (last_size(node->inputs[0]) + last_size(node));
    if (node->op == PYLLM_OP_EXPANDED_ATTENTION)
        products += positions * layer->value_size * (last_size(node->inputs[2]) + last_size(node));
    cost->operations[PYLLM_F32] += 2 * products * step->sequences * row_vectors(node);
    cost->bytes += positions * step->sequences * layer->heads * cached;
}

static void add_scan(pyllm_cost *cost, const pyllm_tensor *node, const pyllm_step_size *step) {
    double state = (double)row_elements(node) * last_size(scan_keys(node));
    cost->operations[PYLLM_F32] += 5 * state * rows_of(node, step); /* decay, write and read */
    cost->bytes += state * step->sequences * sizeof(float);
}

static bool can_run(const pyllm_step_size *step) {
    return step->sequences >= 1 && step->outputs >= 0 && step->tokens >= 1 && step->tokens <= MAX_BATCH_TOKENS &&
           step->length >= 0 && step->length <= MAX_SEQUENCE_TOKENS - step->tokens;
}

static void add_node(pyllm_cost *cost, const pyllm_tensor *node, const pyllm_step_size *step) {
    if (!can_run(step))
        return;
    if (node->op == PYLLM_OP_MATMUL || node->op == PYLLM_OP_EXPERT_MATMUL)
        add_product(cost, node, step);
    else if ((node->op == PYLLM_OP_ATTENTION && !node->cache_layer.is_in_source) ||
             node->op == PYLLM_OP_EXPANDED_ATTENTION)
        add_attention(cost, node, step);
    else if (is_scan(node))
        add_scan(cost, node, step);
}

pyllm_cost pyllm_tensor_cost(const pyllm_tensor *tensor, const pyllm_step_size *step) {
    pyllm_cost cost = {.bytes = 0};
    add_node(&cost, tensor, step);
    return cost;
}

pyllm_cost pyllm_graph_cost(const pyllm_graph *graph, const pyllm_step_size *step) {
    pyllm_cost cost = {.bytes = 0};
    for (int index = 0; index < graph->count; index++)
        add_node(&cost, graph->tensors[index], step);
    return cost;
}
