/* Ops with a state. This backend has one thread, so a sequence's rows come in order. */
#include <math.h>
#include <string.h>

#include "ref/ref.h"

void ref_neighbours(const pyllm_tensor *node, struct row row) {
    const struct step_sequence *sequence = sequence_of(row.step, row.index);
    int64_t before = node->options.neighbours.before, width = row_elements(node->inputs[0]);
    bool has_state = before && !node->options.neighbours.after;
    float *result = result_row(node, row);
    for (int64_t i = 0; i < row_elements(node); i++) {
        int64_t token = row.index - sequence->first_row - before + i / width;
        if (token >= 0 && token < sequence->token_count)
            result[i] = ((const float *)tensor_row(node->inputs[0], sequence->first_row + token, NULL))[i % width];
        else
            result[i] = has_state ? old_state(node, sequence)[(before + token) * width + i % width] : 0;
    }
    if (has_state)
        memcpy(new_state(node, row.step, row.index), result + width, before * width * sizeof *result);
}

/* A column of a scan's state, ready to be updated in place. Its `size` elements are STATE_GROUP apart. */
static float *state_column(const pyllm_tensor *node, struct row row, int64_t head, int64_t column, int64_t size) {
    const struct step_sequence *sequence = sequence_of(row.step, row.index);
    int64_t group = head * divide_up(last_size(node), STATE_GROUP) + column / STATE_GROUP;
    int64_t offset = group * size * STATE_GROUP + column % STATE_GROUP;
    float *state = new_state(node, row.step, row.index) + offset;
    const float *earlier =
        row.index == sequence->first_row ? old_state(node, sequence) : new_state(node, row.step, row.index - 1);
    for (int64_t i = 0; i < size; i++)
        state[i * STATE_GROUP] = earlier[offset + i * STATE_GROUP];
    return state;
}

static double read_column(const float *state, const float *weights, int64_t size) {
    double total = 0;
    for (int64_t i = 0; i < size; i++)
        total += (double)weights[i] * state[i * STATE_GROUP];
    return total;
}

void ref_ssm_scan(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row), *steps = input_row(node, 1, row), *rates = input_row(node, 2, row);
    const float *write = input_row(node, 3, row), *read = input_row(node, 4, row);
    float *result = result_row(node, row);
    int64_t channels = last_size(node), size = last_size(node->inputs[3]);
    for (int64_t channel = 0; channel < channels; channel++) {
        float *state = state_column(node, row, 0, channel, size);
        double step = steps[channel];
        for (int64_t i = 0; i < size; i++)
            state[i * STATE_GROUP] =
                exp(step * rates[i * channels + channel]) * state[i * STATE_GROUP] + write[i] * step * x[channel];
        result[channel] = read_column(state, read, size);
    }
}

void ref_linear_attention(const pyllm_tensor *node, struct row row) {
    const float *values = input_row(node, 2, row), *rates = node->inputs[4] ? input_row(node, 4, row) : NULL;
    float *result = result_row(node, row);
    int64_t heads = row_vectors(node), size = last_size(node->inputs[1]), decays = last_size(node->inputs[3]);
    for (int64_t head = 0; head < heads; head++) {
        int64_t key_start = head / (heads / row_vectors(node->inputs[1])) * size;
        const float *query = (const float *)input_row(node, 0, row) + key_start;
        const float *key = (const float *)input_row(node, 1, row) + key_start;
        const float *decay = (const float *)input_row(node, 3, row) + head * decays;
        for (int64_t column = 0; column < last_size(node); column++) {
            float *state = state_column(node, row, head, column, size);
            double earlier = read_column(state, query, size), value = *values++;
            for (int64_t i = 0; i < size; i++)
                state[i * STATE_GROUP] *= decay[i % decays];
            if (rates)
                value = rates[head] * (value - read_column(state, key, size));
            for (int64_t i = 0; i < size; i++)
                state[i * STATE_GROUP] += key[i] * value;
            *result++ = node->options.read_first ? earlier : read_column(state, query, size);
        }
    }
}
