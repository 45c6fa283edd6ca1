/* The layout of a matrix on a GPU.
 *
 * A segment is 256 columns of a strip of 16 rows, so a strip is its segments end to end. A segment holds each row's
 * words in pieces of 16 bytes, as [pieces, rows, 4], and then its lone numbers, as [rows, blocks]. A warp so reads
 * consecutive memory whether its lanes take a row each or share 8 rows. What a last piece, segment or strip lacks is
 * zeros.
 *
 * Floats stay in rows, which are filled up with zeros to whole steps. */
#pragma once

#include "quant/format.h"

enum { SEGMENT = LARGEST_BLOCK, STRIP = 16, FLOAT_STEP = 32 };

INLINE int segment_blocks(pyllm_type type) { return SEGMENT / format_of(type).block_size; }

/* Of one row. */
INLINE int segment_words(pyllm_type type) { return round_up(segment_blocks(type) * format_of(type).word_count, 4); }

INLINE int segment_bytes(pyllm_type type) {
    return STRIP * (4 * segment_words(type) + segment_blocks(type) * format_of(type).lone_bytes);
}

/* From one strip, or one row of floats, to the next. */
INLINE int64_t gpu_stride(pyllm_type type, int64_t columns) {
    if (is_quantized(type))
        return divide_up(columns, SEGMENT) * segment_bytes(type);
    return round_up(columns, FLOAT_STEP) * format_of(type).block_bytes;
}

INLINE int64_t gpu_matrix_bytes(pyllm_type type, int64_t rows, int64_t columns) {
    return (is_quantized(type) ? divide_up(rows, STRIP) : rows) * gpu_stride(type, columns);
}
