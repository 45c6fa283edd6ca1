/* Rounds activations to 8 bits, with the results of encode_row(). */
#include "cpu/kernels/kernels.h"
#include "quant/half.h"

/* Writes the codes and the sums of each `group` of them, and returns the factor. */
INLINE float round_block(const float *x, int size, int group, int8_t *codes, int16_t *sums) {
    integers largest = {0};
    UNROLLED
    for (int i = 0; i < size; i += LANES) {
        reals values = load(x + i), pairs = values + swap_lanes(values, 1);
        largest = maximum_integers(largest, (integers)values & 0x7fffffff);
        largest = maximum_integers(largest, (integers)pairs & 0x7fffffff);
    }
    float magnitude = float_from_bits(largest_integer_lane(largest));
    /* If the block is not finite, nor is its factor, and the codes do not matter. */
    float inverse = magnitude >= SMALLEST_ACTIVATION ? 127 / magnitude : 0;

    for (int start = 0; start < size; start += group) {
        words total = {0};
        UNROLLED
        for (int offset = 0; offset < group; offset += LANES) {
            integers rounded = round_to_integers(load(x + start + offset) * inverse);
            store_bytes(codes + start + offset, rounded);
            total += (words)rounded & 0xffff;
        }
        *sums++ = (int16_t)sum_integer_lanes((integers)total);
    }
    return magnitude / 127;
}

void ISA(round)(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row), *end = x + row_elements(node);
    if (node->layout.type == PYLLM_A8_32) {
        for (struct activation_32 *block = result_row(node, row); x < end; x += 32, block++) {
            int16_t sum;
            block->factor = round_block(x, 32, 32, block->codes, &sum);
            block->sum = block->factor * sum;
        }
        return;
    }
    for (struct activation_256 *block = result_row(node, row); x < end; x += 256, block++) {
        block->factor = round_block(x, 256, 16, block->codes, block->sums_of_16);
        for (int group = 0; group < 8; group++)
            block->sums_of_32[group] = block->sums_of_16[2 * group] + block->sums_of_16[2 * group + 1];
    }
}
