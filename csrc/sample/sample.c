/* Chooses a token from logits: top-k, top-p and min-p filters, then a draw at some temperature. */
#include <math.h>
#include <stdlib.h>

#include "base/common.h"
#include "base/status.h"

struct candidate {
    float logit;
    int32_t token;
};

struct pyllm_sampler {
    int32_t vocabulary_size;
    struct candidate candidates[];
};

pyllm_status pyllm_sampler_create(int32_t vocabulary_size, pyllm_sampler **sampler) {
    REQUIRE(vocabulary_size >= 1, "sampler: the vocabulary is empty");
    if (!(*sampler = malloc(sizeof **sampler + vocabulary_size * sizeof(struct candidate))))
        return FAIL_NO_MEMORY("a sampler");
    (*sampler)->vocabulary_size = vocabulary_size;
    return PYLLM_OK;
}

void pyllm_sampler_free(pyllm_sampler *sampler) { free(sampler); }

/* The 64-bit finaliser of SplitMix (Steele, Lea and Flood, 2014), with Stafford's constants. */
static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static double uniform(uint64_t seed, uint64_t draw) {
    return (mix(mix(seed) + (draw + 1) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
}

/* Returns NaN if any logit is. Written with independent lanes so that the compiler can use vectors. */
static float highest_logit(const float *logits, int32_t count) {
    enum { WIDTH = 16 };
    float peaks[WIDTH], poison[WIDTH] = {0}, peak = -INFINITY;
    for (int lane = 0; lane < WIDTH; lane++)
        peaks[lane] = -INFINITY;
    int32_t done = 0;
    for (; done + WIDTH <= count; done += WIDTH) {
        for (int lane = 0; lane < WIDTH; lane++) {
            float logit = logits[done + lane];
            peaks[lane] = logit > peaks[lane] ? logit : peaks[lane];
            poison[lane] = isnan(logit) ? logit : poison[lane];
        }
    }
    for (int lane = 0; lane < WIDTH; lane++) {
        float last = done + lane < count ? logits[done + lane] : -INFINITY;
        if (isnan(poison[lane]) || isnan(last))
            return NAN;
        peak = fmaxf(peak, fmaxf(peaks[lane], last));
    }
    return peak;
}

/* A strict order: by logit, and among equals the lower token first. */
static bool precedes(struct candidate a, struct candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

static double mass_of(const struct candidate *candidates, int32_t count, float peak) {
    double mass = 0;
    for (int32_t index = 0; index < count; index++)
        mass += expf(candidates[index].logit - peak);
    return mass;
}

static void swap(struct candidate *a, struct candidate *b) {
    struct candidate held = *a;
    *a = *b;
    *b = held;
}

/* Finds the last of the best candidates whose number, or else whose mass, reaches `wanted`. This is quickselect: it
 * reorders the candidates, and takes linear time where a sort would not. */
static struct candidate find_cut(struct candidate *candidates, int32_t count, double wanted, bool by_mass, float peak) {
    for (uint64_t round = 0; count > 1; round++) {
        swap(&candidates[mix(round + count) % count], &candidates[count - 1]);
        int32_t better = 0;
        for (int32_t index = 0; index < count - 1; index++)
            if (precedes(candidates[index], candidates[count - 1]))
                swap(&candidates[index], &candidates[better++]);
        swap(&candidates[better], &candidates[count - 1]);

        double before = by_mass ? mass_of(candidates, better, peak) : better;
        double through = before + (by_mass ? mass_of(candidates + better, 1, peak) : 1);
        if (better > 0 && before >= wanted) {
            count = better;
        } else if (through >= wanted || better == count - 1) {
            return candidates[better];
        } else {
            wanted -= through;
            candidates += better + 1;
            count -= better + 1;
        }
    }
    return candidates[0];
}

/* Lists, in the order of the tokens, those that are no worse than `cut`. */
static int32_t collect(pyllm_sampler *sampler, const float *logits, struct candidate cut) {
    int32_t count = 0;
    for (int32_t token = 0; token < sampler->vocabulary_size; token++)
        if (logits[token] >= cut.logit && (logits[token] > cut.logit || token <= cut.token))
            sampler->candidates[count++] = (struct candidate){logits[token], token};
    return count;
}

/* Keeps only what beats the k-th best so far, which soon is almost nothing. */
static struct candidate top_k_cut(pyllm_sampler *sampler, const float *logits, int32_t k) {
    int32_t count = 0, capacity = smaller(sampler->vocabulary_size, 4 * (int64_t)k + 256);
    float threshold = -INFINITY;
    for (int32_t token = 0; token < sampler->vocabulary_size; token++) {
        if (logits[token] <= threshold)
            continue;
        sampler->candidates[count++] = (struct candidate){logits[token], token};
        if (count == capacity) {
            threshold = find_cut(sampler->candidates, count, k, false, 0).logit;
            count = k;
        }
    }
    return find_cut(sampler->candidates, count, k, false, 0);
}

static struct candidate filter(pyllm_sampler *sampler, const pyllm_sampling *settings, const float *logits,
                               float peak) {
    struct candidate cut = {-INFINITY, -1};
    if (settings->top_k > 0 && settings->top_k < sampler->vocabulary_size)
        cut = top_k_cut(sampler, logits, settings->top_k);
    if (settings->top_p < 1) {
        int32_t count = collect(sampler, logits, cut);
        cut = find_cut(sampler->candidates, count, settings->top_p * mass_of(sampler->candidates, count, peak), true,
                       peak);
    }
    struct candidate floor = {peak + logf(settings->min_p), INT32_MAX};
    return settings->min_p > 0 && precedes(floor, cut) ? floor : cut;
}

/* Below this, a temperature only tells the highest logit from all others, so ties follow the greedy rule. */
static const float SMALLEST_TEMPERATURE = 1e-10f;

pyllm_status pyllm_sample(pyllm_sampler *sampler, const pyllm_sampling *settings, const float *logits, uint64_t draw,
                          int32_t *token) {
    REQUIRE(settings->temperature >= 0 && isfinite(settings->temperature), "temperature must be finite and at least 0");
    REQUIRE(settings->top_p >= 0 && settings->top_p <= 1, "top_p must be from 0 to 1");
    REQUIRE(settings->min_p >= 0 && settings->min_p <= 1, "min_p must be from 0 to 1");
    float peak = highest_logit(logits, sampler->vocabulary_size);
    REQUIRE(isfinite(peak), "cannot choose a token, because the logits hold %s",
            isnan(peak) ? "NaN"
            : peak > 0  ? "infinity"
                        : "only minus infinity");
    if (settings->temperature < SMALLEST_TEMPERATURE) {
        for (*token = 0; logits[*token] != peak; ++*token)
            continue;
        return PYLLM_OK;
    }

    int32_t count = collect(sampler, logits, filter(sampler, settings, logits, peak));
    struct candidate *candidates = sampler->candidates;
    double total = 0;
    for (int32_t index = 0; index < count; index++) /* from here on, `logit` holds a weight */
        total += candidates[index].logit = expf((candidates[index].logit - peak) / settings->temperature);
    double target = uniform(settings->seed, draw) * total, reached = candidates[0].logit;
    int32_t chosen = 0;
    while (reached <= target && chosen + 1 < count)
        reached += candidates[++chosen].logit;
    *token = candidates[chosen].token;
    return PYLLM_OK;
}
