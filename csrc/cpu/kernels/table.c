/* Which kernel computes which op. */
#include "cpu/kernels/kernels.h"

static row_function *const row_functions[PYLLM_OP_COUNT] = {
    [PYLLM_OP_CACHE_WRITE] = ISA(cache_write),
    [PYLLM_OP_ROUND] = ISA(round),
    [PYLLM_OP_COPY] = cpu_copy,
    [PYLLM_OP_CONCAT] = cpu_concat,
    [PYLLM_OP_GATHER] = cpu_gather,
    [PYLLM_OP_SELECT_OUTPUTS] = cpu_select_outputs,
    [PYLLM_OP_TO_FLOAT] = cpu_to_float,
    [PYLLM_OP_ADD... PYLLM_OP_MAXIMUM] = ISA(binary),
    [PYLLM_OP_EXP... PYLLM_OP_GELU] = ISA(unary),
    [PYLLM_OP_SUM] = ISA(sum),
    [PYLLM_OP_RMS_NORM] = ISA(norm),
    [PYLLM_OP_LAYER_NORM] = ISA(norm),
    [PYLLM_OP_SOFTMAX] = ISA(softmax),
    [PYLLM_OP_ROPE_TABLE] = ISA(rope_table),
    [PYLLM_OP_ROPE] = ISA(rope),
    [PYLLM_OP_NEIGHBOURS] = cpu_neighbours,
};

static void resolve(struct kernel *kernel, int64_t max_rows) {
    switch (kernel->node->op) {
    case PYLLM_OP_MATMUL:
    case PYLLM_OP_EXPERT_MATMUL: ISA(resolve_matmul)(kernel, max_rows); break;
    case PYLLM_OP_ATTENTION: ISA(resolve_attention)(kernel, max_rows); break;
    case PYLLM_OP_EXPANDED_ATTENTION: ISA(resolve_expanded_attention)(kernel, max_rows); break;
    case PYLLM_OP_MOE_ROUTE: ISA(resolve_route)(kernel, max_rows); break;
    case PYLLM_OP_GROUP_NORM: ISA(resolve_group_norm)(kernel, max_rows); break;
    case PYLLM_OP_SSM_SCAN:
    case PYLLM_OP_LINEAR_ATTENTION: ISA(resolve_scan)(kernel, max_rows); break;
    case PYLLM_OP_SAMPLE: ISA(resolve_sample)(kernel, max_rows); break;
    default: kernel->compute_row = row_functions[kernel->node->op];
    }
}

static void interleave(const pyllm_weight *weight, const char *rows, int height, char *panel) {
    pyllm_type type = weight->layout.type;
    size_t stride = pyllm_row_bytes(type, weight->columns);
    ISA(interleave)(type, rows, stride, height, weight->columns, panel, rows + height * stride);
}

const struct instruction_set ISA(kernels) = {
    PANEL_HEIGHT, resolve, interleave, &ISA(selection), ISA(search), ISA(probe_products), ISA(probe_reads),
};
