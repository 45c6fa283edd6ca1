/* Names, by which eval callbacks know tensors. They add no work to a step: a second name belongs to a view. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "graph/ops.h"

enum { LONGEST_SUFFIX = 40 }; /* a slash, an op and a number */

static bool is_computed(const pyllm_tensor *tensor) { return op_table[root_of(tensor)->op].kind != OP_PASSIVE; }

static bool repeats_elements(const pyllm_tensor *tensor) {
    for (int axis = 0; axis < tensor->layout.rank; axis++)
        if (tensor->layout.shape[axis] > 1 && !tensor->strides[axis])
            return true;
    return false;
}

/* Finds the ops without a name that lead to `x`, and returns where the first is. Inputs come before their readers. */
static int mark_nameless(const pyllm_tensor *x, bool *is_marked) {
    int first = x->index;
    for (int index = x->index; index >= first; index--) {
        const pyllm_tensor *node = x->graph->tensors[index];
        EACH_INPUT(number, node) {
            const pyllm_tensor *input = root_of(node->inputs[number]);
            if ((node == x || is_marked[index]) && is_computed(input) && !input->name) {
                is_marked[input->index] = true;
                first = smaller(first, input->index);
            }
        }
    }
    return first;
}

static pyllm_status name_with_sources(pyllm_tensor *x, const char *name, bool *is_marked) {
    int counts[PYLLM_OP_COUNT] = {0};
    size_t size = strlen(name) + LONGEST_SUFFIX;
    int first = mark_nameless(x, is_marked);
    is_marked[x->index] = true;
    for (int index = first; index <= x->index; index++) {
        if (!is_marked[index])
            continue;
        pyllm_tensor *node = x->graph->tensors[index];
        char *text = arena_allocate(&x->graph->arena, size);
        if (!text)
            return FAIL_NO_MEMORY("a name");
        if (node == x)
            snprintf(text, size, "%s", name);
        else if (counts[node->op]++)
            snprintf(text, size, "%s/%s.%d", name, op_table[node->op].name, counts[node->op] - 1);
        else
            snprintf(text, size, "%s/%s", name, op_table[node->op].name);
        node->name = text;
    }
    return PYLLM_OK;
}

pyllm_status pyllm_name(pyllm_tensor *x, const char *name, pyllm_tensor **result) {
    REQUIRE(*name && !strchr(name, '/'), "name: '%s' is empty or has a slash", name);
    TRY(check_has_values("name", x));
    if (!is_computed(x) || repeats_elements(x)) /* a callback could not change those */
        TRY(pyllm_apply(PYLLM_OP_COPY, &x, 1, NULL, &x));
    pyllm_tensor *bearer = *result = x;
    if (x->name && !strchr(x->name, '/'))
        TRY(alias(x, &bearer));
    bool *is_marked = calloc(bearer->index + 1, sizeof *is_marked);
    pyllm_status status = is_marked ? name_with_sources(bearer, name, is_marked) : FAIL_NO_MEMORY("a name");
    free(is_marked);
    return status;
}

const char *pyllm_tensor_name(const pyllm_tensor *tensor) {
    return tensor->op == PYLLM_OP_WEIGHT ? tensor->weight->name : tensor->name;
}

pyllm_status pyllm_weight_name(pyllm_weight *weight, const char *name) {
    char *copy = strdup(name);
    if (!copy)
        return FAIL_NO_MEMORY("a name");
    free(weight->name);
    weight->name = copy;
    return PYLLM_OK;
}
