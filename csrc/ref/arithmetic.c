/* Elementwise ops, reductions and norms. */
#include <math.h>

#include "ref/ref.h"

static double binary(pyllm_op op, double a, double b) {
    switch (op) {
    case PYLLM_OP_ADD: return a + b;
    case PYLLM_OP_SUBTRACT: return a - b;
    case PYLLM_OP_MULTIPLY: return a * b;
    case PYLLM_OP_DIVIDE: return a / b;
    case PYLLM_OP_MINIMUM: return a < b || isnan(a) ? a : b;
    default: return a > b || isnan(a) ? a : b;
    }
}

static double unary(pyllm_op op, double x) {
    switch (op) {
    case PYLLM_OP_EXP: return exp(x);
    case PYLLM_OP_LOG: return log(x);
    case PYLLM_OP_FLOOR: return floor(x);
    case PYLLM_OP_SIGMOID: return 1 / (1 + exp(-x));
    case PYLLM_OP_SOFTPLUS: return fmax(x, 0) + log1p(exp(-fabs(x)));
    case PYLLM_OP_TANH: return tanh(x);
    case PYLLM_OP_RELU: return x < 0 ? 0 : x;
    case PYLLM_OP_SILU: return x / (1 + exp(-x));
    case PYLLM_OP_GELU_ERF: return x / 2 * erfc(-x * M_SQRT1_2);
    default: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    }
}

void ref_binary(const pyllm_tensor *node, struct row row) {
    const float *a = input_row(node, 0, row), *b = input_row(node, 1, row);
    float *result = result_row(node, row);
    for (int64_t i = 0; i < row_elements(node); i++)
        result[i] = binary(node->op, a[element_offset(node->inputs[0], &node->layout, i)],
                           b[element_offset(node->inputs[1], &node->layout, i)]);
}

void ref_unary(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    for (int64_t i = 0; i < row_elements(node); i++)
        result[i] = unary(node->op, x[i]);
}

void ref_sum(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    const pyllm_layout *layout = &node->inputs[0]->layout;
    int axis = node->options.axis;
    int64_t size = layout->shape[axis], inner = product(layout->shape + axis + 1, layout->rank - axis - 1);
    for (int64_t i = 0; i < row_elements(node); i++) {
        double total = 0;
        for (int64_t term = 0; term < size; term++)
            total += x[(i / inner * size + term) * inner + i % inner];
        result[i] = total;
    }
}

void ref_norm(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int64_t size = last_size(node);
    for (int64_t vector = 0; vector < row_vectors(node); vector++, x += size, result += size) {
        double sum = 0, squares = 0;
        for (int64_t i = 0; i < size; i++)
            sum += x[i];
        double center = node->op == PYLLM_OP_LAYER_NORM ? sum / size : 0;
        for (int64_t i = 0; i < size; i++)
            squares += (x[i] - center) * (x[i] - center);
        for (int64_t i = 0; i < size; i++)
            result[i] = (x[i] - center) / sqrt(squares / size + node->options.epsilon);
    }
}

void ref_group_norm(const pyllm_tensor *node, struct row row) {
    const struct step_sequence *sequence = sequence_of(row.step, row.index);
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int64_t size = last_size(node), count = sequence->token_count * size;
    for (int64_t start = 0; start < row_elements(node); start += size) {
        double mean = 0, squares = 0;
        for (int64_t i = 0; i < count; i++) {
            const float *other = tensor_row(node->inputs[0], sequence->first_row + i / size, NULL);
            double deviation = other[start + i % size] - mean;
            mean += deviation / (i + 1);
            squares += deviation * (other[start + i % size] - mean);
        }
        for (int64_t i = start; i < start + size; i++)
            result[i] = (x[i] - mean) / sqrt(squares / count + node->options.epsilon);
    }
}

void ref_softmax(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    int64_t size = last_size(node);
    for (int64_t vector = 0; vector < row_vectors(node); vector++, x += size, result += size) {
        double peak = -INFINITY, total = 0;
        for (int64_t i = 0; i < size; i++)
            peak = x[i] > peak ? x[i] : peak;
        for (int64_t i = 0; i < size; i++)
            total += exp(x[i] - peak);
        for (int64_t i = 0; i < size; i++)
            result[i] = exp(x[i] - peak) / total;
    }
}
