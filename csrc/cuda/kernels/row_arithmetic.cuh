// Elementwise ops, reductions and rounding. Part of chain.cu.
#pragma once

#include "cuda/kernels/row.cuh"

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

DEVICE void binary(const Row &row) {
    const float *left = row.input(0), *right = row.input(1);
    pyllm_op op = row.op.op;
    row.fill([&](int element) {
        float a = left[row.offset(0, element)], b = right[row.offset(1, element)];
        switch (op) {
        case PYLLM_OP_ADD: return a + b;
        case PYLLM_OP_SUBTRACT: return a - b;
        case PYLLM_OP_MULTIPLY: return a * b;
        case PYLLM_OP_DIVIDE: return a / b;
        case PYLLM_OP_MINIMUM: return a < b || a != a ? a : b;
        default: return a > b || a != a ? a : b;
        }
    });
}

DEVICE void unary(const Row &row) {
    const float *input = row.input(0);
    auto apply = [&](auto function) { row.fill([&](int element) { return function(input[element]); }); };
    switch (row.op.op) {
    case PYLLM_OP_EXP: return apply([](float x) { return expf(x); });
    case PYLLM_OP_LOG: return apply([](float x) { return logf(x); });
    case PYLLM_OP_FLOOR: return apply([](float x) { return floorf(x); });
    case PYLLM_OP_SIGMOID: return apply([](float x) { return sigmoid(x); });
    case PYLLM_OP_SOFTPLUS: return apply([](float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); });
    case PYLLM_OP_TANH: return apply([](float x) { return tanhf(x); });
    case PYLLM_OP_RELU: return apply([](float x) { return x < 0 ? 0 : x; });
    case PYLLM_OP_SILU: return apply([](float x) { return x / (1 + expf(-x)); });
    case PYLLM_OP_GELU_ERF: return apply([](float x) { return x / 2 * erfcf(-x * float(M_SQRT1_2)); });
    default: // half of 1 + tanh(u) is the sigmoid of 2u, which does not cancel
        return apply(
            [](float x) { return x * sigmoid(float(2 * M_2_SQRTPI * M_SQRT1_2) * x * fmaf(0.044715f * x, x, 1)); });
    }
}

DEVICE void sum(const Row &row) {
    const float *x = row.input(0);
    int size = row.op.axis_size, inner = row.op.inner;
    row.fill([&](int element) {
        const float *terms = x + element / inner * size * inner + element % inner;
        float total = terms[0];
        for (int term = 1; term < size; term++)
            total += terms[term * inner];
        return total;
    });
}

DEVICE void over_last_axis(const Row &row) {
    int size = row.last_size(), vectors = row.op.elements / size;
    const Crew crew(size, vectors);
    crew.each_vector(vectors, [&](int start) {
        const float *x = row.input(0) + start;
        float *result = row.result() + start, center = 0, correction = 0;
        if (row.op.op == PYLLM_OP_SOFTMAX)
            return crew.softmax(x, result);
        if (row.op.op == PYLLM_OP_LAYER_NORM) { // twice, because a mean far from zero is rounded coarsely
            center = crew.reduce(Add(), 0, [&](int index) { return x[index]; }) / size;
            correction = crew.reduce(Add(), 0, [&](int index) { return x[index] - center; }) / size;
        }
        auto deviation = [&](int index) { return x[index] - center - correction; };
        float squares = crew.reduce(Add(), 0, [&](int index) { return deviation(index) * deviation(index); });
        float factor = 1 / sqrtf(squares / size + row.op.options.epsilon);
        crew.each_element([&](int index) { result[index] = deviation(index) * factor; });
    });
}

// Gives the results of encode_row(). A lane takes 8 values, so a block is 4 lanes or a warp.
DEVICE void round_activations(const Row &row) {
    constexpr int OWN = 8;
    bool is_small = row.op.type == PYLLM_A8_32;
    for (int start = row.first + warp_number() * WARP * OWN; start < row.end; start += thread_count() * OWN) {
        int first = start + OWN * lane_number(), largest = 0, total = 0;
        float values[OWN];
        UNROLLED
        for (int index = 0; index < OWN; index++) {
            values[index] = first < row.end ? row.input(0)[first + index] : 0;
            largest = max(largest, __float_as_int(values[index]) & INT32_MAX); // as bits, so that a NaN wins
            if (index % 2)
                largest = max(largest, __float_as_int(values[index - 1] + values[index]) & INT32_MAX);
        }
        float magnitude = __int_as_float(across_lanes(largest, Larger(), is_small ? 4 : int(WARP)));
        bool is_usable = magnitude >= SMALLEST_ACTIVATION && magnitude < INFINITY;
        uint32_t codes[2] = {};
        UNROLLED
        for (int index = 0; index < OWN; index++) {
            int code = is_usable ? __float2int_rn(values[index] * (127 / magnitude)) : 0;
            codes[index / 4] |= uint32_t(code & 0xff) << index % 4 * 8;
            total += code;
        }
        int of_16 = across_lanes(total, Add(), 2), of_32 = across_lanes(total, Add(), 4);
        if (first >= row.end)
            continue;
        activation_32 *small = row.result<activation_32>() + first / 32;
        activation_256 *large = row.result<activation_256>() + first / 256;
        *reinterpret_cast<uint2 *>(is_small ? small->codes + first % 32 : large->codes + first % 256) =
            make_uint2(codes[0], codes[1]);
        if (is_small && first % 32 == 0)
            small->factor = magnitude / 127, small->sum = magnitude / 127 * of_32;
        if (!is_small && first % 16 == 0)
            large->sums_of_16[first % 256 / 16] = of_16;
        if (!is_small && first % 32 == 0)
            large->sums_of_32[first % 256 / 32] = of_32;
        if (!is_small && first % 256 == 0)
            large->factor = magnitude / 127;
    }
}
