/* Ops that move or recode values. */
#include <string.h>

#include "quant/codec.h"
#include "ref/ref.h"

int64_t element_offset(const pyllm_tensor *input, const pyllm_layout *result, int64_t index) {
    int64_t offset = 0;
    for (int axis = result->rank - 1; axis >= 0; index /= result->shape[axis--])
        offset += index % result->shape[axis] * broadcast_stride(input, result->rank, axis);
    return offset;
}

void ref_copy(const pyllm_tensor *node, struct row row) {
    const int32_t *x = input_row(node, 0, row);
    int32_t *result = result_row(node, row);
    for (int64_t i = 0; i < row_elements(node); i++)
        result[i] = x[element_offset(node->inputs[0], &node->layout, i)];
}

void ref_concat(const pyllm_tensor *node, struct row row) {
    const int32_t *a = input_row(node, 0, row), *b = input_row(node, 1, row);
    int32_t *result = result_row(node, row);
    int axis = node->options.axis;
    int64_t inner = node->strides[axis];
    for (int64_t i = 0; i < row_elements(node); i++)
        result[i] = i / inner % node->layout.shape[axis] < node->inputs[0]->layout.shape[axis] ? *a++ : *b++;
}

void ref_gather(const pyllm_tensor *node, struct row row) {
    const pyllm_weight *table = node->inputs[0]->weight;
    const int32_t *ids = input_row(node, 1, row);
    float *result = result_row(node, row);
    for (int64_t i = 0; i < row_elements(node->inputs[1]); i++) {
        if (ids[i] >= 0 && ids[i] < table->rows)
            weight_decode_row(table, 0, ids[i], result + i * table->columns);
        else
            report_bad_index(row.step, node);
    }
}

void ref_select_outputs(const pyllm_tensor *node, struct row row) {
    memcpy(result_row(node, row), tensor_row(node->inputs[0], row.step->output_rows[row.index], NULL), row_bytes(node));
}

void ref_to_float(const pyllm_tensor *node, struct row row) {
    const int32_t *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    for (int64_t i = 0; i < row_elements(node); i++)
        result[i] = x[i];
}

void ref_round(const pyllm_tensor *node, struct row row) {
    encode_row(node->layout.type, input_row(node, 0, row), result_row(node, row), row_elements(node));
}
