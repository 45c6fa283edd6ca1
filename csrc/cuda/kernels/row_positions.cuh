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

// A lane has each of a block's values, and rounds it as quant/encode.c does.
DEVICE void write_block(const sheet &to, char *page, int slot, int block, float value) {
    bool is_narrow = to.type == PYLLM_Q4_0;
    int own = __float_as_int(fabsf(value)), peak = across_lanes(own, Larger()); // a NaN wins
    float extreme = __shfl_sync(ALL_LANES, value, __ffs(__ballot_sync(ALL_LANES, own == peak)) - 1);
    float scale = is_narrow ? extreme / -8 : __int_as_float(peak) / 127;
    float scaled = fabsf(scale) >= 0x1p-126f ? value * (1 / scale) : 0;
    int code = is_narrow ? min(int(scaled + 8.5f), 15) : int(scaled + copysignf(0x1.fffffep-2f, scaled));
    int upper = __shfl_down_sync(ALL_LANES, code, CACHE_BLOCK / 2), cells = block_cells(to.type);
    if (lane_number() < cells)
        page[slot_offset(to, slot) + block * cells + lane_number()] = is_narrow ? code | upper << 4 : code;
    if (lane_number() == 0)
        *reinterpret_cast<uint16_t *>(page + scale_offset(to, block, slot)) = to_halves(scale, 0);
}

// A warp writes one vector, or NaNs if it `is_spoiled`, and fills it up with zeros. Returns whether it stored a value
// that is not finite.
DEVICE bool write_vector(const sheet &to, char *page, int slot, const float *source, bool is_spoiled) {
    float largest = to.type == PYLLM_F32 ? INFINITY : LARGEST_CACHED(to.type);
    bool is_finite = true;
    ROLLED
    for (int first = 0; first < to.width; first += WARP) {
        int column = first + lane_number();
        float value = is_spoiled ? NAN : column < to.size ? source[column] : 0;
        value = fabsf(value) > largest ? copysignf(largest, value) : value;
        is_finite &= fabsf(value) < INFINITY;
        if (is_quantized(to.type))
            write_block(to, page, slot, first / CACHE_BLOCK, value);
        else if (column < to.width && to.type == PYLLM_F16)
            reinterpret_cast<uint16_t *>(page + slot_offset(to, slot))[column] = to_halves(value, 0);
        else if (column < to.width)
            reinterpret_cast<float *>(page + slot_offset(to, slot))[column] = value;
    }
    return __any_sync(ALL_LANES, !is_finite);
}

// A warp takes a head. It spoils the key of a value that is not finite.
DEVICE void cache_write(const Row &row) {
    const cache_layer &layer = row.op.layer;
    int position = row.step.positions[row.index];
    char *page = page_table(row.step, sequence_of(row.step, row.index), layer)[position / PAGE_TOKENS];
    for (int head = warp_number(); head < layer.heads; head += warp_count()) {
        bool is_spoiled = false;
        ROLLED
        for (int is_value = !layer.is_latent; is_value >= 0; is_value--) {
            const sheet to = sheet_of(&layer, row.step.cache_type, head, is_value);
            is_spoiled =
                write_vector(to, page, position % PAGE_TOKENS, row.input(is_value) + head * to.size, is_spoiled);
        }
    }
}
