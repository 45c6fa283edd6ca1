/* Ops that treat every element alone. */
#include "cpu/kernels/kernels.h"

struct operand {
    const float *values;
    int64_t stride;
};

INLINE reals load_operand(struct operand operand, int index, int lanes) {
    if (operand.stride == 1)
        return load_lanes(operand.values + index, lanes);
    reals result = splat(operand.values[0]);
    for (int lane = 0; operand.stride && lane < lanes; lane++)
        result[lane] = operand.values[(index + lane) * operand.stride];
    return result;
}

INLINE reals apply_binary(pyllm_op op, reals x, reals y) {
    switch (op) {
    case PYLLM_OP_ADD: return x + y;
    case PYLLM_OP_SUBTRACT: return x - y;
    case PYLLM_OP_MULTIPLY: return x * y;
    case PYLLM_OP_DIVIDE: return x / y;
    case PYLLM_OP_MINIMUM: return choose(x == x, minimum(x, y), x);
    default: return choose(x == x, maximum(x, y), x);
    }
}

INLINE void combine(pyllm_op op, struct operand a, struct operand b, float *result, int count) {
    EACH_VECTOR(i, lanes, count) {
        store_lanes(result + i, apply_binary(op, load_operand(a, i, lanes), load_operand(b, i, lanes)), lanes);
    }
}

/* Whether one stride covers the operand's whole row. */
static bool is_uniform(const pyllm_tensor *operand, const pyllm_tensor *node) {
    return row_elements(operand) == 1 || (row_elements(operand) == row_elements(node) && is_dense(operand));
}

INLINE void binary(pyllm_op op, const pyllm_tensor *node, struct row row) {
    bool whole_row = is_uniform(node->inputs[0], node) && is_uniform(node->inputs[1], node);
    int size = whole_row ? row_elements(node) : last_size(node), runs = whole_row ? 1 : row_vectors(node);
    int rank = node->layout.rank;
    float *result = result_row(node, row);
    for (int run = 0; run < runs; run++, result += size) {
        struct operand operands[2];
        for (int index = 0; index < 2; index++) {
            const pyllm_tensor *input = node->inputs[index];
            operands[index].values = input_row(node, index, row);
            operands[index].values += run ? vector_offset(input, &node->layout, run) : 0;
            operands[index].stride = whole_row ? row_elements(input) > 1 : broadcast_stride(input, rank, rank - 1);
        }
        /* The usual strides get loops of their own. */
        struct operand a = operands[0], b = operands[1];
        if (a.stride == 1 && b.stride == 1)
            combine(op, (struct operand){a.values, 1}, (struct operand){b.values, 1}, result, size);
        else if (a.stride == 1 && b.stride == 0)
            combine(op, (struct operand){a.values, 1}, (struct operand){b.values, 0}, result, size);
        else
            combine(op, a, b, result, size);
    }
}

/* Gives an op a loop of its own. */
#define SPECIALIZE(kind, OP) \
    case PYLLM_OP_##OP: kind(PYLLM_OP_##OP, node, row); break

void ISA(binary)(const pyllm_tensor *node, struct row row) {
    switch (node->op) {
        SPECIALIZE(binary, ADD);
        SPECIALIZE(binary, SUBTRACT);
        SPECIALIZE(binary, MULTIPLY);
        SPECIALIZE(binary, DIVIDE);
        SPECIALIZE(binary, MINIMUM);
    default: binary(PYLLM_OP_MAXIMUM, node, row);
    }
}

INLINE reals apply_unary(pyllm_op op, reals x) {
    const float twice_root_of_2_over_pi = M_2_SQRTPI * M_SQRT2;
    switch (op) {
    case PYLLM_OP_EXP: return exponential(x);
    case PYLLM_OP_LOG: return logarithm(x);
    case PYLLM_OP_FLOOR: return round_down(x);
    case PYLLM_OP_SIGMOID: return sigmoid(x);
    case PYLLM_OP_SOFTPLUS: return softplus(x);
    case PYLLM_OP_TANH: return hyperbolic_tangent(x);
    case PYLLM_OP_RELU: return maximum(splat(0), x);
    case PYLLM_OP_SILU: return x / (1 + exponential(-x));
    case PYLLM_OP_GELU_ERF: return x * normal_distribution(x);
    default: return x / (1 + exponential(-twice_root_of_2_over_pi * multiply_add(0.044715f * x, x * x, x)));
    }
}

INLINE void unary(pyllm_op op, const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int count = row_elements(node);
    EACH_VECTOR(i, lanes, count) { store_lanes(result + i, apply_unary(op, load_lanes(x + i, lanes)), lanes); }
}

void ISA(unary)(const pyllm_tensor *node, struct row row) {
    switch (node->op) {
        SPECIALIZE(unary, EXP);
        SPECIALIZE(unary, LOG);
        SPECIALIZE(unary, FLOOR);
        SPECIALIZE(unary, SIGMOID);
        SPECIALIZE(unary, SOFTPLUS);
        SPECIALIZE(unary, TANH);
        SPECIALIZE(unary, RELU);
        SPECIALIZE(unary, SILU);
        SPECIALIZE(unary, GELU_ERF);
    default: unary(PYLLM_OP_GELU, node, row);
    }
}
