#include "memory/sheet.h"

#include "quant/codec.h"
#include "quant/half.h"

enum { SCALE_BYTES = 2 };

/* `bytes` is a constant, so that each cell is one move. */
INLINE void copy_strided(char *target, int target_step, const char *source, int source_step, int count, int bytes) {
    for (int cell = 0; cell < count; cell++)
        memcpy(target + cell * target_step, source + cell * source_step, bytes);
}

static void copy_cells(char *target, int target_step, const char *source, int source_step, int count) {
    int bytes = smaller(target_step, source_step);
    if (target_step == source_step)
        memcpy(target, source, count * bytes);
    else if (bytes == 1)
        copy_strided(target, target_step, source, source_step, count, 1);
    else if (bytes == 2)
        copy_strided(target, target_step, source, source_step, count, 2);
    else
        copy_strided(target, target_step, source, source_step, count, 4);
}

static int elements_in(struct sheet sheet, int block) { return smaller(CACHE_BLOCK, sheet.size - block * CACHE_BLOCK); }

static int cells_in(struct sheet sheet, int block) {
    return is_quantized(sheet.type) ? block_cells(sheet.type) : elements_in(sheet, block);
}

static int64_t block_offset(struct sheet sheet, int slot, int block) {
    return slot_offset(sheet, slot) + (int64_t)block * block_cells(sheet.type) * cell_interval(sheet);
}

static void load_block(struct sheet sheet, const char *page, int slot, int block, char *stored) {
    if (is_quantized(sheet.type))
        stored = (char *)memcpy(stored, page + scale_offset(sheet, block, slot), SCALE_BYTES) + SCALE_BYTES;
    copy_cells(stored, cell_bytes(sheet.type), page + block_offset(sheet, slot, block), cell_interval(sheet),
               cells_in(sheet, block));
}

static void store_block(struct sheet sheet, char *page, int slot, int block, const char *stored) {
    if (is_quantized(sheet.type)) {
        memcpy(page + scale_offset(sheet, block, slot), stored, SCALE_BYTES);
        stored += SCALE_BYTES;
    }
    copy_cells(page + block_offset(sheet, slot, block), cell_interval(sheet), stored, cell_bytes(sheet.type),
               cells_in(sheet, block));
}

void load_vector(struct sheet sheet, const char *page, int slot, char *vector) {
    for (int block = 0; block * CACHE_BLOCK < sheet.size; block++)
        load_block(sheet, page, slot, block, vector + block * stored_bytes(sheet.type, CACHE_BLOCK, 1));
}

void store_vector(struct sheet sheet, char *page, int slot, const char *vector) {
    for (int block = 0; block * CACHE_BLOCK < sheet.size; block++)
        store_block(sheet, page, slot, block, vector + block * stored_bytes(sheet.type, CACHE_BLOCK, 1));
    int bytes = cell_bytes(sheet.type);
    if (!is_quantized(sheet.type)) /* tensor cores multiply a row's padding too */
        memset(page + slot_offset(sheet, slot) + sheet.size * bytes, 0, (sheet.width - sheet.size) * bytes);
}

void read_block(struct sheet sheet, const char *page, int slot, int block, float values[CACHE_BLOCK]) {
    char stored[CACHE_BLOCK * sizeof(float)] = {0};
    load_block(sheet, page, slot, block, stored);
    decode_row(sheet.type, stored, values, CACHE_BLOCK);
}

void write_block(struct sheet sheet, char *page, int slot, int block, const float *values) {
    float own[CACHE_BLOCK] = {0}, largest = sheet.type == PYLLM_F32 ? INFINITY : LARGEST_CACHED(sheet.type);
    uint16_t stored[CACHE_BLOCK * 2];
    for (int i = 0; i < elements_in(sheet, block); i++)
        own[i] = fabsf(values[i]) > largest ? copysignf(largest, values[i]) : values[i];
    for (int i = 0; sheet.type == PYLLM_F16 && i < CACHE_BLOCK; i++)
        stored[i] = half_from_float(own[i]);
    if (sheet.type != PYLLM_F16)
        encode_row(sheet.type, own, stored, CACHE_BLOCK);
    store_block(sheet, page, slot, block, (char *)stored);
}
