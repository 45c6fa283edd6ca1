#include "quant/codec.h"
#include "quant/half.h"

/* Compares bits, which order as the magnitudes do and let a NaN win, so that it reaches the result. */
static float largest_magnitude(const float *values, int count) {
    int32_t largest = 0;
    for (int i = 0; i < count; i++) {
        int32_t magnitude = float_bits(values[i]) & 0x7fffffff;
        largest = magnitude > largest ? magnitude : largest;
    }
    return float_from_bits(largest);
}

/* Writes the factor and returns its inverse, or 0 if the block can only be zeros or NaNs. */
static float write_factor(float factor, uint8_t *block) {
    uint16_t half = half_from_float(factor);
    memcpy(block, &half, sizeof half);
    return isnormal(factor) ? 1 / factor : 0;
}

static void encode_q8_0(const float *values, uint8_t *block) {
    float inverse = write_factor(largest_magnitude(values, 32) / 127, block);
    memset(block + 2, 0, 32);
    for (int i = 0; inverse && i < 32; i++) {
        /* Halves round away from zero. */
        float scaled = values[i] * inverse;
        block[2 + i] = (int)(scaled + copysignf(0x1.fffffep-2f, scaled));
    }
}

static void encode_q4_0(const float *values, uint8_t *block) {
    /* The codes stand for -8 to 7, so the extreme value, whatever its sign, becomes -8. */
    float magnitude = largest_magnitude(values, 32);
    int extreme = 0;
    while (fabsf(values[extreme]) < magnitude)
        extreme++;
    float inverse = write_factor(copysignf(magnitude, values[extreme]) / -8, block);
    memset(block + 2, 0x88, 16);
    for (int i = 0; inverse && i < 16; i++) {
        int low = values[i] * inverse + 8.5f, high = values[i + 16] * inverse + 8.5f;
        block[2 + i] = (low < 15 ? low : 15) | (high < 15 ? high : 15) << 4;
    }
}

/* Returns the factor. */
static float round_activations(const float *values, int8_t *codes, int count) {
    float magnitude = largest_magnitude(values, count);
    for (int i = 0; i < count; i += 2)
        if (fabsf(values[i] + values[i + 1]) > magnitude)
            magnitude = fabsf(values[i] + values[i + 1]);
    bool usable = magnitude >= SMALLEST_ACTIVATION && isfinite(magnitude);
    for (int i = 0; i < count; i++)
        codes[i] = usable ? rintf(values[i] * (127 / magnitude)) : 0;
    return magnitude / 127;
}

static int sum_codes(const int8_t *codes, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++)
        sum += codes[i];
    return sum;
}

static void encode_activation_32(const float *values, struct activation_32 *block) {
    block->factor = round_activations(values, block->codes, 32);
    block->sum = block->factor * sum_codes(block->codes, 32);
}

static void encode_activation_256(const float *values, struct activation_256 *block) {
    block->factor = round_activations(values, block->codes, 256);
    for (int group = 0; group < 16; group++)
        block->sums_of_16[group] = sum_codes(block->codes + 16 * group, 16);
    for (int group = 0; group < 8; group++)
        block->sums_of_32[group] = sum_codes(block->codes + 32 * group, 32);
}

static void encode_floats(pyllm_type type, const float *values, char *row, int64_t count) {
    if (type == PYLLM_F32)
        memcpy(row, values, count * sizeof *values);
    for (int64_t i = 0; type != PYLLM_F32 && i < count; i++) {
        uint16_t bits = type == PYLLM_F16 ? half_from_float(values[i]) : bfloat_from_float(values[i]);
        memcpy(row + 2 * i, &bits, sizeof bits);
    }
}

bool can_encode(pyllm_type type) { return is_float(type) || type == PYLLM_Q8_0 || type == PYLLM_Q4_0; }

void encode_row(pyllm_type type, const float *values, void *row, int64_t count) {
    struct format format = format_of(type);
    if (is_float(type)) {
        encode_floats(type, values, row, count);
        return;
    }
    for (int64_t index = 0; index < count / format.block_size; index++, values += format.block_size) {
        void *block = (char *)row + index * format.block_bytes;
        switch (type) {
        case PYLLM_Q8_0: encode_q8_0(values, block); break;
        case PYLLM_Q4_0: encode_q4_0(values, block); break;
        case PYLLM_A8_32: encode_activation_32(values, block); break;
        case PYLLM_A8_256: encode_activation_256(values, block); break;
        default: break;
        }
    }
}
