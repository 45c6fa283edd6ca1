/* Floats to and from a cache's types, with the bits of memory/sheet.c. */
#pragma once

#include "cpu/kernels/kernels.h"
#include "quant/half.h"

enum { BLOCK_VECTORS = CACHE_BLOCK / LANES };

INLINE reals saturate(pyllm_type type, reals values) {
    return minimum(splat(LARGEST_CACHED(type)), maximum(splat(-LARGEST_CACHED(type)), values));
}

/* For F32 and F16. The offset and the stride count elements. */
INLINE void write_elements(pyllm_type type, const float *source, int count, void *page, int64_t offset, int stride) {
    if (type == PYLLM_F32) {
        for (int i = 0; i < count; i++)
            ((float *)page)[offset + i * stride] = source[i];
        return;
    }
    uint16_t *target = (uint16_t *)page + offset;
    EACH_VECTOR(i, lanes, count) {
        reals saturated = saturate(PYLLM_F16, load_lanes(source + i, lanes));
        uint16_t halves[LANES];
        store_halves(stride == 1 ? target + i : halves, saturated); /* rows of values have room for whole vectors */
        for (int lane = 0; stride > 1 && lane < lanes; lane++)
            target[(i + lane) * stride] = halves[lane];
    }
}

/* Rounds up to a block of values, and returns its scale. */
INLINE float round_block(pyllm_type type, const float *source, int count, int8_t cells[CACHE_BLOCK]) {
    float values[CACHE_BLOCK] = {0};
    integers peaks = {0};
    EACH_VECTOR(i, lanes, count) {
        store(values + i, saturate(type, load_lanes(source + i, lanes)));
        peaks = maximum_integers(peaks, (integers)magnitude_of(load(values + i))); /* a NaN wins */
    }
    float peak = float_from_bits(largest_integer_lane(peaks));
    int extreme = 0;
    while (type == PYLLM_Q4_0 && fabsf(values[extreme]) < peak)
        extreme++;
    float scale = type == PYLLM_Q8_0 ? peak / 127 : copysignf(peak, values[extreme]) / -8;
    integers codes[BLOCK_VECTORS];
    UNROLLED
    for (int vector = 0; vector < BLOCK_VECTORS; vector++) {
        reals scaled = isnormal(scale) ? load(values + vector * LANES) * (1 / scale) : splat(0);
        reals nearly_half = (reals)((words)splat(0x1.fffffep-2f) | ((words)scaled & 0x80000000));
        codes[vector] = __builtin_convertvector(
            type == PYLLM_Q8_0 ? scaled + nearly_half : minimum(scaled + 8.5f, splat(15)), integers);
    }
    UNROLLED
    for (int vector = 0; vector < block_cells(type) / LANES; vector++) {
        integers cell = codes[vector];
        if (type == PYLLM_Q4_0) /* as a signed byte */
            cell |= (integers)((words)codes[vector + BLOCK_VECTORS / 2] << 28) >> 24;
        store_bytes(cells + vector * LANES, cell);
    }
    return scale;
}

INLINE void write_blocks(pyllm_type type, struct sheet sheet, char *page, int slot, const float *source) {
    int8_t *target = (int8_t *)page + slot_offset(sheet, slot), cells[CACHE_BLOCK];
    for (int first = 0; first < sheet.size; first += CACHE_BLOCK, target += block_cells(type) * cell_interval(sheet)) {
        float scale = round_block(type, source + first, smaller(CACHE_BLOCK, sheet.size - first),
                                  sheet.is_transposed ? cells : target);
        *(uint16_t *)(page + scale_offset(sheet, first / CACHE_BLOCK, slot)) = half_from_float(scale);
        for (int cell = 0; sheet.is_transposed && cell < block_cells(type); cell++)
            target[cell * KEY_GROUP] = cells[cell];
    }
}

INLINE void write_vector(struct sheet sheet, char *page, int slot, const float *source) {
    if (sheet.type == PYLLM_Q8_0)
        write_blocks(PYLLM_Q8_0, sheet, page, slot, source);
    else if (sheet.type == PYLLM_Q4_0)
        write_blocks(PYLLM_Q4_0, sheet, page, slot, source);
    else if (sheet.is_transposed)
        write_elements(sheet.type, source, sheet.size, page + slot_offset(sheet, slot), 0, KEY_GROUP);
    else
        write_elements(sheet.type, source, sheet.size, page + slot_offset(sheet, slot), 0, 1);
}

/* The codes of some cells. The second half of a Q4_0 block is in their high bits. */
INLINE reals load_codes(pyllm_type type, const char *cells, bool is_second_half) {
    if (type == PYLLM_Q8_0)
        return to_reals(load_signed_bytes(cells));
    words bytes = load_bytes(cells);
    /* Joined to 2 ** 23, a code is the last bits of a float. */
    return (reals)((is_second_half ? bytes >> 4 : bytes & 15) | float_bits(0x1p23f)) - (0x1p23f + 8);
}

INLINE void read_blocks(pyllm_type type, struct sheet sheet, const char *page, int slot, int count, float *target) {
    const char *cells = page + slot_offset(sheet, slot);
    for (int end = slot + count; slot < end; slot++) {
        for (int block = 0; block < sheet.width / CACHE_BLOCK; block++, cells += block_cells(type)) {
            reals scale = low_half(*(const uint16_t *)(page + scale_offset(sheet, block, slot)) + (words){0});
            UNROLLED
            for (int i = 0; i < CACHE_BLOCK; i += LANES, target += LANES)
                store(target, load_codes(type, cells + i % block_cells(type), i >= CACHE_BLOCK / 2) * scale);
        }
    }
}

/* Some rows as [count, width] floats: in the page, or if they have to be converted, in `room`. */
INLINE const float *read_rows(struct sheet sheet, const char *page, int slot, int count, float *room) {
    const char *rows = page + slot_offset(sheet, slot);
    if (sheet.type == PYLLM_F32)
        return (const float *)rows;
    if (sheet.type == PYLLM_Q8_0)
        read_blocks(PYLLM_Q8_0, sheet, page, slot, count, room);
    if (sheet.type == PYLLM_Q4_0)
        read_blocks(PYLLM_Q4_0, sheet, page, slot, count, room);
    for (int i = 0; sheet.type == PYLLM_F16 && i < count * sheet.width; i += ROW_ALIGNMENT) {
        UNROLLED
        for (int offset = 0; offset < ROW_ALIGNMENT; offset += LANES)
            store(room + i + offset, load_halves(rows + 2 * (i + offset)));
    }
    return room;
}
