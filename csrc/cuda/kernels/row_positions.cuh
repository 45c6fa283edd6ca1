// What happens to keys before attention: rotation, and the write into the cache. Part of chain.cu.
#pragma once

#include "cuda/kernels/row.cuh"

DEVICE void rope_table(const Row &row) {
    int pairs = row.last_size();
    IN_PARALLEL(pair, pairs) {
        float sine, cosine;
        sincosf(row.step.positions[row.index] * row.input(0)[pair], &sine, &cosine);
        row.result()[pair] = cosine * row.op.options.magnitude;
        row.result()[pairs + pair] = sine * row.op.options.magnitude;
    }
}

DEVICE void rope(const Row &row) {
    const float *x = row.input(0), *table = row.input(1);
    int size = row.last_size(), pairs = row.op.input_elements[1] / 2;
    bool interleaved = row.op.options.interleaved;
    row.fill([&](int element) {
        int column = element % size;
        if (column >= 2 * pairs)
            return x[element];
        bool is_second = interleaved ? column % 2 : column >= pairs;
        int pair = interleaved ? column / 2 : column - is_second * pairs, distance = interleaved ? 1 : pairs;
        float partner = is_second ? x[element - distance] : -x[element + distance];
        return fmaf(x[element], table[pair], partner * table[pairs + pair]);
    });
}

// An F16 cache saturates: one large value must not turn every later token into NaN.
DEVICE void write_element(pyllm_type type, char *page, int64_t offset, float value) {
    constexpr float HALF_MAX = 65504;
    if (type == PYLLM_F32)
        reinterpret_cast<float *>(page)[offset] = value;
    else
        reinterpret_cast<uint16_t *>(page)[offset] =
            to_halves(fabsf(value) > HALF_MAX ? copysignf(HALF_MAX, value) : value, 0);
}

// A warp takes a head. It fills the rows up with zeros, and spoils the key of a value that is not finite.
DEVICE void cache_write(const Row &row) {
    const cache_layer &layer = row.op.layer;
    pyllm_type type = row.step.cache_type;
    int position = row.step.positions[row.index], slot = position % PAGE_TOKENS;
    char *page = page_table(row.step, sequence_of(row.step, row.index), layer)[position / PAGE_TOKENS];
    for (int head = warp_number(); head < layer.heads; head += warp_count()) {
        bool is_spoiled = false;
        for (int column = lane_number(); !layer.is_latent && column < value_stride(&layer); column += WARP) {
            float value = column < layer.value_size ? row.input(1)[head * layer.value_size + column] : 0;
            is_spoiled |= value != value || (type == PYLLM_F32 && fabsf(value) == INFINITY);
            write_element(type, page, value_offset(&layer, head, slot) + column, value);
        }
        is_spoiled = __any_sync(ALL_LANES, is_spoiled);
        for (int column = lane_number(); column < key_stride(&layer); column += WARP) {
            float key = column < layer.key_size ? row.input(0)[head * layer.key_size + column] : 0;
            write_element(type, page, key_offset(&layer, head, slot) + column, is_spoiled ? NAN : key);
        }
    }
}
