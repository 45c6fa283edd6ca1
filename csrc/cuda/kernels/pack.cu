// Rearranges rows, as a file has them, into the layout of quant/segment.h.
#include "cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256;

DEVICE void move_bytes(char *target, const char *source, int count, bool is_present) {
    for (int byte = 0; byte < count; byte++)
        target[byte] = is_present ? source[byte] : 0;
}

// A thread moves one block, or one step of floats.
__global__ void pack(pyllm_type type, const char *rows, int row_count, int columns, int units, int64_t total,
                     char *packed) {
    int64_t index = int64_t(blockIdx.x) * THREADS + thread_number(), row = index / units, unit = index % units;
    if (index >= total)
        return;
    format layout = format_of(type);
    const char *source = rows + row * (columns / layout.block_size) * layout.block_bytes;
    if (is_float(type)) {
        for (int64_t column = unit * FLOAT_STEP; column < (unit + 1) * FLOAT_STEP; column++)
            move_bytes(packed + row * gpu_stride(type, columns) + column * layout.block_bytes,
                       source + column * layout.block_bytes, layout.block_bytes, column < columns);
        return;
    }
    bool is_present = row < row_count && unit * layout.block_size < columns;
    int blocks = segment_blocks(type), block = unit % blocks, own = row % STRIP;
    char *segment = packed + row / STRIP * gpu_stride(type, columns) + unit / blocks * segment_bytes(type);
    source += unit * layout.block_bytes;
    for (int word = 0; word < segment_words(type) / blocks; word++) {
        int at = block * layout.word_count + word;
        move_bytes(segment + 16 * (at / 4 * STRIP + own) + at % 4 * 4, source + layout.words_offset + 4 * word, 4,
                   is_present && word < layout.word_count);
    }
    move_bytes(segment + 4 * STRIP * segment_words(type) + (own * blocks + block) * layout.lone_bytes,
               source + lone_offset(layout), layout.lone_bytes, is_present);
}

} // namespace

void launch_packing(Target target, pyllm_type type, const char *rows, int row_count, int columns, char *packed) {
    int units = is_float(type) ? divide_up(columns, FLOAT_STEP) : divide_up(columns, SEGMENT) * segment_blocks(type);
    int64_t total = round_up(row_count, is_float(type) ? 1 : int(STRIP)) * units;
    launch(target, {divide_up(total, THREADS), THREADS}, pack, type, rows, row_count, columns, units, total, packed);
}
