#include "quant/panel.h"

#include <string.h>

INLINE void move(bool into_panel, char *in_panel, char *in_row, size_t bytes) {
    memcpy(into_panel ? in_panel : in_row, into_panel ? in_row : in_panel, bytes);
}

INLINE void move_row(bool into_panel, pyllm_type type, char *panel, int height, int lane, char *row, size_t bytes) {
    struct format unit = panel_unit(type);
    for (; bytes >= (size_t)unit.block_bytes; bytes -= unit.block_bytes, row += unit.block_bytes) {
        for (int byte = 0; byte < unit.lone_bytes; byte++)
            move(into_panel, panel + unit.lone_bytes * lane + byte, row + lone_offset(unit) + byte, 1);
        panel += unit.lone_bytes * height;
        for (int word = 0; word < unit.word_count; word++, panel += 4 * height)
            move(into_panel, panel + 4 * lane, row + unit.words_offset + 4 * word, 4);
    }
    if (bytes) /* an odd count of 16-bit floats */
        move(into_panel, panel + 4 * lane, row, 2);
}

void panel_write_row(pyllm_type type, char *panel, int height, int lane, const char *row, size_t bytes) {
    move_row(true, type, panel, height, lane, (char *)row, bytes);
}

void panel_read_row(pyllm_type type, const char *panel, int height, int lane, char *row, size_t bytes) {
    move_row(false, type, (char *)panel, height, lane, row, bytes);
}
