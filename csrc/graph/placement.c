/* Where each op runs. Only matrices are placed by hand. Everything else follows them, so that little has to move. */
#include "base/gpu.h"
#include "base/status.h"
#include "graph/ops.h"
#include "graph/scan.h"

/* Between equals, a GPU wins, and then the later tensor. */
static bool weighs_more(const pyllm_tensor *a, const pyllm_tensor *b) {
    if (!a->layout.rows != !b->layout.rows)
        return a->layout.rows;
    if (row_elements(a) != row_elements(b))
        return row_elements(a) > row_elements(b);
    return !a->device != !b->device ? a->device : a->index > b->index;
}

static const pyllm_tensor *heaviest_input(const pyllm_tensor *node) {
    const pyllm_tensor *heaviest = NULL;
    EACH_INPUT(index, node) {
        const pyllm_tensor *input = root_of(node->inputs[index]);
        if (op_table[input->op].kind != OP_PASSIVE && (!heaviest || weighs_more(input, heaviest)))
            heaviest = input;
    }
    return heaviest;
}

static void put(pyllm_tensor *node, int device, const char *reason) {
    node->device = device;
    node->device_reason = reason;
}

void place_node(pyllm_tensor *node) {
    const pyllm_tensor *input = heaviest_input(node);
    if (node->op == PYLLM_OP_ATTENTION || node->op == PYLLM_OP_EXPANDED_ATTENTION)
        put(node, node->cache_layer.device, "its keys and values are there");
    else if (is_matrix_input(node, 0))
        put(node, node->inputs[0]->weight->device, "its weight is there");
    else if (is_scan(node) && last_size(scan_keys(node)) > LONGEST_GPU_STATE)
        put(node, PYLLM_CPU, "its state is too long for a GPU's registers");
    else if (input)
        put(node, input->device, "its input is there");
    else
        put(node, node->inputs[0]->graph->device, "the op before it is there");
}

pyllm_status pyllm_graph_continue_on(pyllm_graph *graph, int device) {
    TRY(check_device(device));
    graph->device = device;
    return PYLLM_OK;
}

int pyllm_tensor_device(const pyllm_tensor *tensor) { return root_of(tensor)->device; }
const char *pyllm_tensor_device_reason(const pyllm_tensor *tensor) { return tensor->device_reason; }
