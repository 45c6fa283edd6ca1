/* One key or value at a time, on the host. Outside a page it is a row of its type, filled up to whole blocks. */
#pragma once

#include "memory/page.h"

INLINE size_t vector_bytes(struct sheet sheet) {
    return stored_bytes(sheet.type, sheet.size, divide_up(sheet.size, CACHE_BLOCK));
}

void load_vector(struct sheet sheet, const char *page, int slot, char *vector);
void store_vector(struct sheet sheet, char *page, int slot, const char *vector);

/* The elements from `block * CACHE_BLOCK` on, as floats. Those past the vector's size are zeros. */
void read_block(struct sheet sheet, const char *page, int slot, int block, float values[CACHE_BLOCK]);
/* Rounds as many of `values` as the vector has there. */
void write_block(struct sheet sheet, char *page, int slot, int block, const float *values);
