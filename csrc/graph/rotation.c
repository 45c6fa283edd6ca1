#include "graph/rotation.h"

#include <stdlib.h>

#include "base/status.h"

/* How many joins, or divisions, are looked through. Without a limit, a graph could overflow the stack, or take time
 * that doubles with each. */
enum { MOST_NESTED = 8 };

static bool joins_columns(const pyllm_tensor *tensor) {
    return tensor->op == PYLLM_OP_CONCAT && tensor->options.axis == tensor->layout.rank - 1;
}

static struct rotation find_rotation(const pyllm_tensor *keys, int64_t first_column, int depth) {
    if (!joins_columns(keys) || depth == MOST_NESTED)
        return (struct rotation){keys->op == PYLLM_OP_ROPE ? keys : NULL, first_column};
    struct rotation first = find_rotation(keys->inputs[0], first_column, depth + 1);
    return first.rope ? first : find_rotation(keys->inputs[1], first_column + last_size(keys->inputs[0]), depth + 1);
}

struct rotation rotation_of(const pyllm_tensor *cache_write) { return find_rotation(cache_write->inputs[0], 0, 0); }

/* Frequencies are a constant, or one divided by another. */
static bool can_evaluate(const pyllm_tensor *tensor, int64_t count, int depth) {
    if (tensor->op == PYLLM_OP_DIVIDE && depth < MOST_NESTED)
        return can_evaluate(tensor->inputs[0], count, depth + 1) && can_evaluate(tensor->inputs[1], count, depth + 1);
    return tensor->op == PYLLM_OP_WEIGHT && row_elements(tensor) == count && tensor->weight->data &&
           !tensor->weight->device && !tensor->weight->panel_height;
}

static float evaluate(const pyllm_tensor *tensor, int index) {
    if (tensor->op == PYLLM_OP_DIVIDE)
        return evaluate(tensor->inputs[0], index) / evaluate(tensor->inputs[1], index);
    return ((const float *)tensor->weight->data)[index];
}

float frequency_of(struct rotation rotation, int pair) { return evaluate(rotation.rope->inputs[1]->inputs[0], pair); }

/* Whether `rope` is all that ties these keys to their positions. */
static bool can_move(const pyllm_tensor *keys, const pyllm_tensor *rope, const bool *is_positional) {
    while (joins_columns(keys) && is_positional[keys->index]) {
        int positional = is_positional[keys->inputs[1]->index];
        if (is_positional[keys->inputs[!positional]->index])
            return false;
        keys = keys->inputs[positional];
    }
    if (keys != rope)
        return !is_positional[keys->index];
    const pyllm_tensor *table = rope->inputs[1];
    return !is_positional[rope->inputs[0]->index] && table->op == PYLLM_OP_ROPE_TABLE &&
           can_evaluate(table->inputs[0], last_size(table), 0);
}

static bool can_move_all(const pyllm_graph *graph, bool *is_positional) {
    for (int index = 0; index < graph->count; index++) {
        const pyllm_tensor *node = graph->tensors[index];
        /* What attention gives is taken to depend on distances alone. */
        if (node->op == PYLLM_OP_ATTENTION || node->op == PYLLM_OP_EXPANDED_ATTENTION)
            continue;
        is_positional[index] = node->op == PYLLM_OP_POSITIONS || node->op == PYLLM_OP_ROPE_TABLE;
        EACH_INPUT(number, node) { is_positional[index] |= is_positional[node->inputs[number]->index]; }
    }
    EACH_CACHE_WRITE(node, graph) {
        if (!can_move(node->inputs[0], rotation_of(node).rope, is_positional) ||
            (node->inputs[1] && is_positional[node->inputs[1]->index]))
            return false;
    }
    return true;
}

pyllm_status pyllm_graph_check_shift(const pyllm_graph *graph) {
    for (int device = 0; device < PYLLM_MAX_DEVICES; device++)
        if (graph->memory.state_floats[device])
            return FAIL(PYLLM_UNSUPPORTED, "cannot shift: a recurrent state cannot forget a part of its tokens");
    if (graph->memory.block > 1)
        return FAIL(PYLLM_UNSUPPORTED, "cannot shift: the model's tokens see ahead");
    bool *is_positional = calloc(graph->count + 1, sizeof *is_positional);
    if (!is_positional)
        return FAIL_NO_MEMORY("checking a shift");
    bool can = can_move_all(graph, is_positional);
    free(is_positional);
    if (!can)
        return FAIL(PYLLM_UNSUPPORTED,
                    "cannot shift: the model has learned positions, or others that no rotation undoes");
    return PYLLM_OK;
}
