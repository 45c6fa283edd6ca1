// Ops that only move data. Part of chain.cu.
#pragma once

#include "cuda/kernels/blocks.cuh"
#include "cuda/kernels/row.cuh"

DEVICE void copy(const Row &row) {
    const int *x = row.op.op == PYLLM_OP_SELECT_OUTPUTS ? row.op.inputs[0].rows.at<int>(row.step.output_rows[row.index])
                                                        : row.input<int>(0);
    bool converts = row.op.op == PYLLM_OP_TO_FLOAT;
    row.fill<int>([&](int element) {
        int value = x[row.offset(0, element)];
        return converts ? __float_as_int(float(value)) : value;
    });
}

DEVICE void concat(const Row &row) {
    const int *a = row.input<int>(0), *b = row.input<int>(1);
    int run = row.op.shape[row.op.options.axis] * row.op.inner, of_a = row.op.axis_size * row.op.inner;
    row.fill<int>([&](int element) {
        int outer = element / run, within = element % run;
        return within < of_a ? a[outer * of_a + within] : b[outer * (run - of_a) + within - of_a];
    });
}

DEVICE void gather(const Row &row) {
    const Matrices &table = row.op.lookup.table;
    IN_PARALLEL(element, row.op.elements) {
        int id = row.input<int>(1)[element / table.columns];
        if (unsigned(id) < unsigned(table.rows))
            row.result()[element] = weight_at(table, 0, id, element % table.columns);
        else
            atomicExch(row.op.lookup.alarm.flag, row.op.lookup.alarm.number);
    }
}

DEVICE void neighbours(const Row &row) {
    const Sequence &sequence = sequence_of(row.step, row.index);
    int before = row.op.options.neighbours.before, width = row.op.input_elements[0],
        own = row.index - sequence.first_row;
    bool has_state = before && !row.op.options.neighbours.after;
    IN_PARALLEL(element, row.op.elements) {
        int token = own - before + element / width, column = element % width;
        float value = 0;
        if (token >= 0 && token < sequence.token_count)
            value = row.op.inputs[0].rows.at(sequence.first_row + token)[column];
        else if (has_state && sequence.old_state)
            value = sequence.old_state[row.op.state_offset + (before + token) * width + column];
        row.result()[element] = value;
        if (has_state && element >= width && ends_state(row.step, row.index))
            row.step.states[row.index][row.op.state_offset + element - width] = value;
    }
}
