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

INLINE void combine(pyllm_op op, struct operand a, struct operand b, float *result, int count) {
    EACH_VECTOR(i, lanes, count) {
        reals x = load_operand(a, i, lanes), y = load_operand(b, i, lanes);
        reals z = op == PYLLM_OP_ADD        ? x + y
                  : op == PYLLM_OP_SUBTRACT ? x - y
                  : op == PYLLM_OP_MULTIPLY ? x * y
                                            : x / y;
        store_lanes(result + i, z, lanes);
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

void ISA(binary)(const pyllm_tensor *node, struct row row) {
    switch (node->op) {
    case PYLLM_OP_ADD: binary(PYLLM_OP_ADD, node, row); break;
    case PYLLM_OP_SUBTRACT: binary(PYLLM_OP_SUBTRACT, node, row); break;
    case PYLLM_OP_MULTIPLY: binary(PYLLM_OP_MULTIPLY, node, row); break;
    default: binary(PYLLM_OP_DIVIDE, node, row);
    }
}

INLINE reals hyperbolic_tangent(reals x) {
    /* Near zero the general form cancels, and the series is exact enough. */
    reals square = x * x;
    reals series = multiply_add(multiply_add(square, splat(-17.0f / 315), splat(2.0f / 15)), square, splat(-1.0f / 3));
    return choose(square < 0.04f, multiply_add(series * square, x, x), 1 - 2 / (1 + exponential(x + x)));
}

INLINE reals apply(pyllm_op op, reals x) {
    const float twice_root_of_2_over_pi = M_2_SQRTPI * M_SQRT2;
    switch (op) {
    case PYLLM_OP_EXP: return exponential(x);
    case PYLLM_OP_SIGMOID: return sigmoid(x);
    case PYLLM_OP_TANH: return hyperbolic_tangent(x);
    case PYLLM_OP_RELU: return maximum(splat(0), x);
    case PYLLM_OP_SILU: return x / (1 + exponential(-x));
    default: return x / (1 + exponential(-twice_root_of_2_over_pi * multiply_add(0.044715f * x, x * x, x)));
    }
}

INLINE void unary(pyllm_op op, const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int count = row_elements(node);
    EACH_VECTOR(i, lanes, count) { store_lanes(result + i, apply(op, load_lanes(x + i, lanes)), lanes); }
}

void ISA(unary)(const pyllm_tensor *node, struct row row) {
    switch (node->op) {
    case PYLLM_OP_EXP: unary(PYLLM_OP_EXP, node, row); break;
    case PYLLM_OP_SIGMOID: unary(PYLLM_OP_SIGMOID, node, row); break;
    case PYLLM_OP_TANH: unary(PYLLM_OP_TANH, node, row); break;
    case PYLLM_OP_RELU: unary(PYLLM_OP_RELU, node, row); break;
    case PYLLM_OP_SILU: unary(PYLLM_OP_SILU, node, row); break;
    default: unary(PYLLM_OP_GELU, node, row);
    }
}
