/* What the samplers need, in linear time. Most of a vocabulary is passed over a block at a time. */
#include <float.h>

#include "cpu/kernels/kernels.h"
#include "sample/host.h"

enum { BLOCK = 64, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

INLINE reals lane_peaks(const float *block) {
    reals peaks = load(block);
    UNROLLED
    for (int i = LANES; i < BLOCK; i += LANES)
        peaks = maximum(peaks, load(block + i));
    return peaks;
}

static float peak_of(const float *keys, int32_t count) {
    reals peaks = splat(-INFINITY);
    integers unordered = {0};
    int32_t done = 0;
    for (; done + BLOCK <= count; done += BLOCK) {
        peaks = maximum(peaks, lane_peaks(keys + done));
        UNROLLED
        for (int i = 0; i < BLOCK; i += LANES)
            unordered |= load(keys + done + i) != load(keys + done + i);
    }
    EACH_VECTOR(i, lanes, count - done) {
        reals rest = keep_lanes(load_lanes(keys + done + i, lanes), lanes, -INFINITY);
        peaks = maximum(peaks, rest);
        unordered |= rest != rest;
    }
    return sum_integer_lanes(unordered) ? NAN : largest_lane(peaks);
}

static void weigh(const float *logits, int32_t count, float peak, float *weights) {
    EACH_VECTOR(i, lanes, count) {
        reals x = maximum(keep_lanes(load_lanes(logits + i, lanes) - peak, lanes, 0), splat(LOWEST_LOG_WEIGHT));
        x *= (float)M_LOG2E;
        reals shifted = x + ROUNDING_SHIFT, rest = x - (shifted - ROUNDING_SHIFT);
        store_lanes(weights + i, POWER_OF_TWO(rest) * (reals)(((words)shifted + 127 + WEIGHT_BITS) << 23), lanes);
    }
}

INLINE int32_t append_above(const float *keys, int32_t start, int32_t end, float floor, int32_t *indices,
                            int32_t found) {
    for (int32_t index = start; index < end; index++) {
        indices[found] = index;
        found += keys[index] >= floor;
    }
    return found;
}

static int32_t above(const float *keys, int32_t count, float floor, int32_t *indices) {
    int32_t found = 0, done = 0;
    for (; done + BLOCK <= count; done += BLOCK)
        if (largest_lane(lane_peaks(keys + done)) >= floor)
            found = append_above(keys, done, done + BLOCK, floor, indices, found);
    return append_above(keys, done, count, floor, indices, found);
}

/* An integer that is lower for a better key, and the same for both zeros. */
INLINE uint32_t rank_of(float key) {
    uint32_t bits;
    memcpy(&bits, &(float){key + 0.0f}, sizeof bits);
    return bits ^ (~((int32_t)bits >> 31) & INT32_MAX);
}

/* The last entry to take among those that are `open`, or -1 if all together fall short. This is a radix selection: each
 * round spreads their ranks over the digits, and leaves open only those of the digit in which the sum is reached. */
static int32_t last_wanted(const float *keys, const float *weights, int64_t wanted, int32_t *open, int32_t count) {
    while (count > 0) {
        uint32_t lowest = UINT32_MAX, highest = 0;
        for (int32_t at = 0; at < count; at++) {
            lowest = smaller(lowest, rank_of(keys[open[at]]));
            highest = larger(highest, rank_of(keys[open[at]]));
        }
        if (lowest == highest)
            break;
        int shift = larger(32 - __builtin_clz(highest - lowest) - DIGIT_BITS, 0);
        int64_t amounts[DIGITS] = {0};
        for (int32_t at = 0; at < count; at++)
            amounts[(rank_of(keys[open[at]]) - lowest) >> shift] += weights ? amount_of(weights[open[at]]) : 1;
        uint32_t digit = 0;
        for (; digit < DIGITS && amounts[digit] < wanted; digit++)
            wanted -= amounts[digit];
        int32_t kept = 0;
        for (int32_t at = 0; at < count; at++) {
            open[kept] = open[at];
            kept += (rank_of(keys[open[at]]) - lowest) >> shift == digit;
        }
        count = kept;
    }
    for (int32_t at = 0; at < count; at++)
        if ((wanted -= weights ? amount_of(weights[open[at]]) : 1) <= 0)
            return open[at];
    return -1;
}

/* The entries that can be among the `wanted` best. Those are no worse than as many of the blocks' peaks. */
static int32_t shortlist(const float *keys, int32_t count, int64_t wanted, int32_t *indices, int32_t *spare) {
    int32_t blocks = count / BLOCK, found = 0;
    float *peaks = (float *)spare + blocks;
    for (int32_t block = 0; block < blocks; block++)
        peaks[block] = largest_lane(lane_peaks(keys + block * BLOCK));
    int32_t last = last_wanted(peaks, NULL, wanted, spare, above(peaks, blocks, -FLT_MAX, spare));
    float floor = last < 0 ? -FLT_MAX : peaks[last];
    for (int32_t block = 0; block < blocks; block++)
        if (peaks[block] >= floor)
            found = append_above(keys, block * BLOCK, (block + 1) * BLOCK, floor, indices, found);
    return append_above(keys, blocks * BLOCK, count, floor, indices, found);
}

static int32_t best(const float *keys, const float *weights, int32_t count, int64_t wanted, int32_t *indices,
                    int32_t *spare) {
    count = weights ? above(keys, count, -FLT_MAX, indices) : shortlist(keys, count, wanted, indices, spare);
    int32_t last = last_wanted(keys, weights, wanted, memcpy(spare, indices, count * sizeof *indices), count), kept = 0;
    if (last < 0)
        return count;
    for (int32_t at = 0; at < count; at++) {
        int32_t index = indices[kept] = indices[at];
        kept += (keys[index] > keys[last]) | ((keys[index] == keys[last]) & (index <= last));
    }
    return kept;
}

const struct selection ISA(selection) = {peak_of, weigh, above, best};

static void sample(const pyllm_tensor *node, struct row row) { sample_row(&ISA(selection), node, row); }

void ISA(resolve_sample)(struct kernel *kernel, UNUSED int64_t max_rows) {
    kernel->compute_row = sample;
    kernel->scratch_bytes = sampling_scratch_bytes(last_size(kernel->node->inputs[0]));
}
