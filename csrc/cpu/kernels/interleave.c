/* Turns rows into a panel (quant/panel.h): once at load, or piece by piece for a weight that is used in place. */
#include "cpu/kernels/kernels.h"

enum { WORD_STRIDE = 4 * PANEL_HEIGHT };

/* `count` is at least 4. One vector's rows go first, because rows that are 4 KiB apart share a set of the cache. */
INLINE void transpose_words(const char *rows, size_t row_stride, int64_t count, char *panel, const char *upcoming) {
    UNROLLED
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        for (int64_t next = 0; next < count; next += 4, upcoming += 4 * sizeof(words)) {
            int64_t first = smaller(next, count - 4); /* the last four may overlap the four before */
            words columns[4];
            prefetch_lines(upcoming, sizeof columns);
            load_transposed(rows + vector * LANES * row_stride + 4 * first, row_stride, columns);
            UNROLLED
            for (int word = 0; word < 4; word++)
                store_words(panel + (first + word) * WORD_STRIDE + vector * sizeof(words), columns[word]);
        }
    }
}

INLINE void interleave_blocks(pyllm_type type, const char *rows, size_t row_stride, int64_t columns, char *panel,
                              const char *upcoming) {
    struct format format = format_of(type);
    if (!format.lone_bytes) {
        transpose_words(rows, row_stride, columns / format.block_size * format.word_count, panel, upcoming);
        return;
    }
    for (int64_t column = 0; column < columns; column += format.block_size) {
        UNROLLED
        for (int lane = 0; lane < PANEL_HEIGHT; lane++)
            memcpy(panel + format.lone_bytes * lane, rows + lane * row_stride + lone_offset(format), format.lone_bytes);
        transpose_words(rows + format.words_offset, row_stride, format.word_count,
                        panel + format.lone_bytes * PANEL_HEIGHT, upcoming);
        prefetch_lines(upcoming + 4 * format.word_count * PANEL_HEIGHT, format.lone_bytes * PANEL_HEIGHT);
        rows += format.block_bytes;
        panel += format.block_bytes * PANEL_HEIGHT;
        upcoming += format.block_bytes * PANEL_HEIGHT;
    }
}

void ISA(interleave)(pyllm_type type, const char *rows, size_t row_stride, int height, int64_t columns, char *panel,
                     const char *upcoming) {
    size_t bytes = pyllm_row_bytes(type, columns);
    if (height < PANEL_HEIGHT || (is_float(type) && (bytes < 16 || bytes % 4))) {
        memset(panel, 0, panel_bytes(type, columns, PANEL_HEIGHT));
        for (int lane = 0; lane < height; lane++)
            panel_write_row(type, panel, PANEL_HEIGHT, lane, rows + lane * row_stride, bytes);
        return;
    }
    switch (type) {
#define INTERLEAVE(TYPE) \
    case TYPE: interleave_blocks(TYPE, rows, row_stride, columns, panel, upcoming); break;
        QUANTIZED_TYPES(INTERLEAVE)
    default: transpose_words(rows, row_stride, bytes / 4, panel, upcoming);
    }
}
