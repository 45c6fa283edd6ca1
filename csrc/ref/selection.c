/* What the samplers need, by sorting. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "ref/ref.h"
#include "sample/host.h"

static float peak_of(const float *keys, int32_t count) {
    float peak = -INFINITY;
    for (int32_t index = 0; index < count; index++)
        if (keys[index] > peak || isnan(keys[index]))
            peak = keys[index];
    return peak;
}

static void weigh(const float *logits, int32_t count, float peak, float *weights) {
    for (int32_t index = 0; index < count; index++) {
        float x = fmaxf(logits[index] - peak, LOWEST_LOG_WEIGHT) * (float)M_LOG2E, power = nearbyintf(x);
        weights[index] = ldexpf(POWER_OF_TWO(x - power), (int)power + WEIGHT_BITS);
    }
}

static int32_t above(const float *keys, int32_t count, float floor, int32_t *indices) {
    int32_t found = 0;
    for (int32_t index = 0; index < count; index++)
        if (keys[index] >= floor)
            indices[found++] = index;
    return found;
}

struct entry {
    float key;
    int32_t index;
};

static int by_index(const void *a, const void *b) { return *(const int32_t *)a - *(const int32_t *)b; }

static int best_first(const void *first, const void *second) {
    const struct entry *a = first, *b = second;
    return a->key > b->key ? -1 : a->key < b->key ? 1 : a->index - b->index;
}

static int32_t best(const float *keys, const float *weights, int32_t count, int64_t wanted, int32_t *indices,
                    int32_t *spare) {
    struct entry *entries = (struct entry *)spare;
    int32_t present = above(keys, count, -FLT_MAX, indices), taken = 0;
    for (int32_t index = 0; index < present; index++)
        entries[index] = (struct entry){keys[indices[index]], indices[index]};
    qsort(entries, present, sizeof *entries, best_first);
    for (; taken < present && wanted > 0; taken++) {
        indices[taken] = entries[taken].index;
        wanted -= weights ? amount_of(weights[indices[taken]]) : 1;
    }
    qsort(indices, taken, sizeof *indices, by_index);
    return taken;
}

const struct selection ref_selection = {peak_of, weigh, above, best};

void ref_sample(const pyllm_tensor *node, struct row row) { sample_row(&ref_selection, node, row); }
