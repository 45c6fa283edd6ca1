/* The samplers. Each is given at least one candidate, finite logits, and their peak. */
#pragma once

#include "sample/candidates.h"

typedef void sampler_function(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling);

TEAMED sampler_function apply_bias, apply_penalties, apply_dry;
TEAMED sampler_function apply_mask, apply_top_n_sigma, apply_top_k, apply_typical, apply_top_p, apply_min_p, apply_xtc;
TEAMED sampler_function apply_temperature;
TEAMED sampler_function choose_greedily, choose_at_random, choose_by_mirostat, choose_by_mirostat_2,
    choose_by_adaptive_p;

/* The 64-bit finaliser of SplitMix (Steele, Lea and Flood, 2014), with Stafford's constants. */
INLINE uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

/* From 0 up to 1. There is no generator to advance, so a step that fails or is repeated changes nothing. */
INLINE double random_share(const pyllm_sampler *sampler, const pyllm_sampling *sampling) {
    const uint64_t golden = 0x9e3779b97f4a7c15;
    uint64_t key = mix(mix(sampler->seed) + (sampler->stream + 1) * golden);
    return (mix(key + (sampling->draw + 1) * golden) >> 11) * 0x1p-53;
}
