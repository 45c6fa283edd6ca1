/* Ops that only move data. */
#include <string.h>

#include "cpu/instruction_set.h"

void cpu_copy(const pyllm_tensor *node, struct row row) {
    const pyllm_tensor *input = node->inputs[0];
    const int32_t *x = input_row(node, 0, row);
    int32_t *result = result_row(node, row);
    int64_t size = last_size(node), stride = broadcast_stride(input, node->layout.rank, node->layout.rank - 1);
    for (int vector = 0; vector < row_vectors(node); vector++, result += size) {
        const int32_t *source = x + vector_offset(input, &node->layout, vector);
        if (stride == 1)
            memcpy(result, source, size * sizeof *result);
        else
            for (int64_t i = 0; i < size; i++)
                result[i] = source[i * stride];
    }
}

void cpu_concat(const pyllm_tensor *node, struct row row) {
    int64_t runs = product(node->layout.shape, node->options.axis);
    char *result = result_row(node, row);
    for (int64_t run = 0; run < runs; run++) {
        for (int input = 0; input < 2; input++) {
            size_t bytes = row_bytes(node->inputs[input]) / runs;
            memcpy(result, (const char *)input_row(node, input, row) + run * bytes, bytes);
            result += bytes;
        }
    }
}

void cpu_gather(const pyllm_tensor *node, struct row row) {
    const pyllm_weight *table = node->inputs[0]->weight;
    const int32_t *id = input_row(node, 1, row);
    float *result = result_row(node, row);
    for (int64_t count = row_vectors(node); count > 0; count--, id++, result += table->columns) {
        if ((uint32_t)*id < table->rows)
            weight_decode_row(table, 0, *id, result);
        else
            report_bad_index(row.step, node);
    }
}

void cpu_select_outputs(const pyllm_tensor *node, struct row row) {
    struct row token = {row.step, .index = row.step->output_rows[row.index]};
    memcpy(result_row(node, row), input_row(node, 0, token), row_bytes(node));
}

void cpu_to_float(const pyllm_tensor *node, struct row row) {
    const int32_t *x = input_row(node, 0, row);
    float *result = result_row(node, row);
    for (int64_t i = 0, count = row_elements(node); i < count; i++)
        result[i] = x[i];
}

void cpu_neighbours(const pyllm_tensor *node, struct row row) {
    const struct step_sequence *sequence = sequence_of(row.step, row.index);
    int before = node->options.neighbours.before, after = node->options.neighbours.after;
    int64_t own = row.index - sequence->first_row, width = row_elements(node->inputs[0]);
    size_t bytes = width * sizeof(float);
    float *result = result_row(node, row), *target = result;
    for (int64_t token = own - before; token <= own + after; token++, target += width) {
        if (token >= 0 && token < sequence->token_count)
            memcpy(target, tensor_row(node->inputs[0], sequence->first_row + token, NULL), bytes);
        else if (after)
            memset(target, 0, bytes);
        else
            memcpy(target, old_state(node, sequence) + (before + token) * width, bytes);
    }
    if (before && !after && ends_state(row.step, row.index))
        memcpy(new_state(node, row.step, row.index), result + width, before * bytes);
}
