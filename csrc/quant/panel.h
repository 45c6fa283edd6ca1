/* The interleaved layout of a matrix, which gives each lane of a vector a row of its own.
 *
 * A panel holds `height` rows, a unit of columns at a time: first the rows' lone numbers, then word 0 of every
 * row, word 1 of every row, and so on. No bit moves within a word, so interleaving knows nothing about a format but
 * where its words are, and a matrix keeps its size. Rows that the last panel lacks are zeros. */
#pragma once

#include "quant/format.h"

/* The columns that are interleaved together: a block, or as many floats as fill a word. */
INLINE struct format panel_unit(pyllm_type type) {
    struct format format = format_of(type);
    if (is_quantized(type))
        return format;
    return (struct format){
        .name = format.name, .block_size = 4 / format.block_bytes, .block_bytes = 4, .word_count = 1};
}

INLINE size_t panel_bytes(pyllm_type type, int64_t columns, int height) {
    struct format unit = panel_unit(type);
    return divide_up(columns, unit.block_size) * unit.block_bytes * height;
}

/* Copies `bytes` of a row, from the start of a unit on, into or out of lane `lane`. */
void panel_write_row(pyllm_type type, char *panel, int height, int lane, const char *row, size_t bytes);
void panel_read_row(pyllm_type type, const char *panel, int height, int lane, char *row, size_t bytes);
