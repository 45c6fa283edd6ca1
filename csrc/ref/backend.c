#include <string.h>

#include "base/status.h"
#include "ref/ref.h"
#include "sample/host.h"

static row_function *const functions[PYLLM_OP_COUNT] = {
    [PYLLM_OP_CACHE_WRITE] = ref_cache_write,
    [PYLLM_OP_ATTENTION] = ref_attention,
    [PYLLM_OP_EXPANDED_ATTENTION] = ref_expanded_attention,
    [PYLLM_OP_ROUND] = ref_round,
    [PYLLM_OP_COPY] = ref_copy,
    [PYLLM_OP_CONCAT] = ref_concat,
    [PYLLM_OP_GATHER] = ref_gather,
    [PYLLM_OP_SELECT_OUTPUTS] = ref_select_outputs,
    [PYLLM_OP_TO_FLOAT] = ref_to_float,
    [PYLLM_OP_ADD... PYLLM_OP_MAXIMUM] = ref_binary,
    [PYLLM_OP_EXP... PYLLM_OP_GELU] = ref_unary,
    [PYLLM_OP_SUM] = ref_sum,
    [PYLLM_OP_RMS_NORM] = ref_norm,
    [PYLLM_OP_LAYER_NORM] = ref_norm,
    [PYLLM_OP_SOFTMAX] = ref_softmax,
    [PYLLM_OP_GROUP_NORM] = ref_group_norm,
    [PYLLM_OP_ROPE_TABLE] = ref_rope_table,
    [PYLLM_OP_ROPE] = ref_rope,
    [PYLLM_OP_MATMUL] = ref_matmul,
    [PYLLM_OP_MOE_ROUTE] = ref_moe_route,
    [PYLLM_OP_EXPERT_MATMUL] = ref_matmul,
    [PYLLM_OP_NEIGHBOURS] = ref_neighbours,
    [PYLLM_OP_SSM_SCAN] = ref_ssm_scan,
    [PYLLM_OP_LINEAR_ATTENTION] = ref_linear_attention,
    [PYLLM_OP_SAMPLE] = ref_sample,
};

static pyllm_status resolve(UNUSED const pyllm_backend *backend, struct kernel *kernel, UNUSED int64_t max_rows) {
    const pyllm_tensor *node = kernel->node;
    kernel->compute_row = functions[node->op];
    /* Room for three vectors along the last axis, which is the most that any op keeps. */
    int64_t size = larger(last_size(node), last_size(node->inputs[0]));
    if (node->op == PYLLM_OP_EXPANDED_ATTENTION)
        size = larger(size, node->cache_layer.key_size);
    kernel->scratch_bytes = node->op == PYLLM_OP_SAMPLE ? sampling_scratch_bytes(size) : 3 * sizeof(double) * size;
    return PYLLM_OK;
}

static pyllm_status pack(pyllm_backend *backend, pyllm_weight *weight, const void *data, size_t bytes) {
    char *copy = arena_allocate(&backend->weights, bytes);
    if (!copy)
        return FAIL_NO_MEMORY("a weight");
    weight->data = memcpy(copy, data, bytes);
    return PYLLM_OK;
}

pyllm_status pyllm_reference_backend_create(pyllm_backend **backend) {
    static const struct backend_interface interface = {resolve, run_on_host, pack};
    TRY(backend_create(&interface, "reference", 1, backend));
    (*backend)->selection = &ref_selection;
    return PYLLM_OK;
}
