/* Reads a fuzzer's bytes as choices. Past their end, every choice is the first. */
#pragma once

#include <math.h>

#include "base/common.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define ONE_OF(choices, type, ...) ((const type[]){__VA_ARGS__})[below(choices, COUNT(((const type[]){__VA_ARGS__})))]

struct choices {
    const uint8_t *next, *end;
    uint64_t random; /* for bulk data, which would use the bytes up */
};

static inline uint32_t draw(uint64_t *state) { return (*state = *state * 6364136223846793005u + 1) >> 32; }

/* The count is at most 256. */
static inline int below(struct choices *choices, int count) {
    return choices->next < choices->end ? *choices->next++ % count : 0;
}

static inline bool flip(struct choices *choices) { return below(choices, 2); }
static inline bool rarely(struct choices *choices) { return below(choices, 64) == 63; }

/* Each of these gives the usual value, or now and then one that a careless or hostile caller might. */
static inline int32_t usually(struct choices *choices, int32_t usual) {
    if (!rarely(choices))
        return usual;
    return ONE_OF(choices, int32_t, 0, 1, -1, 2, 63, 64, 65, 1025, 1 << 16, 1 << 20, INT32_MAX / 4, INT32_MAX - 1,
                  INT32_MAX, INT32_MIN, usual ^ 1, usual / 2);
}

static inline int64_t usually_wide(struct choices *choices, int32_t usual) {
    return rarely(choices) ? ONE_OF(choices, int64_t, INT64_MAX, INT64_MIN, 1ll << 32, 1ll << 44)
                           : usually(choices, usual);
}

static inline double usually_real(struct choices *choices, double usual) {
    return rarely(choices) ? ONE_OF(choices, double, 0, -1, 1, 1e-40, 1e-300, 3e38, 1e300, INFINITY, -INFINITY, NAN)
                           : usual;
}

static inline int32_t any_index(struct choices *choices, int count) { return usually(choices, below(choices, count)); }
static inline double any_fraction(struct choices *choices) {
    return usually_real(choices, below(choices, 256) / 255.0);
}

/* Sizes on both sides of the vectors' widths. */
static inline int any_size(struct choices *choices) {
    return ONE_OF(choices, int, 1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 64);
}
