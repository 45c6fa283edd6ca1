#include "sample/chain.h"

#include "sample/samplers.h"

static TEAMED void apply(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    switch (sampler->kind) {
    case PYLLM_SAMPLER_MASK: apply_mask(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_BIAS: apply_bias(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_PENALTIES: apply_penalties(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_DRY: apply_dry(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_TOP_N_SIGMA: apply_top_n_sigma(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_TOP_K: apply_top_k(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_TYPICAL: apply_typical(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_TOP_P: apply_top_p(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_MIN_P: apply_min_p(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_XTC: apply_xtc(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_TEMPERATURE: apply_temperature(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_GREEDY: choose_greedily(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_DIST: choose_at_random(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_MIROSTAT: choose_by_mirostat(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_MIROSTAT_2: choose_by_mirostat_2(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_ADAPTIVE_P: choose_by_adaptive_p(candidates, sampler, sampling); break;
    case PYLLM_SAMPLER_KIND_COUNT: break;
    }
}

TEAMED struct candidates whole_vocabulary(const struct selection *selection, int32_t size, const float *logits,
                                          void *scratch) {
    float *room = (float *)scratch;
    return (struct candidates){
        .selection = selection,
        .vocabulary_size = size,
        .count = size,
        .logits = logits,
        .is_peak_stale = true,
        .own_logits = room,
        .weights = room + size,
        .keys = room + 2 * (size_t)size,
        .own_tokens = (int32_t *)room + 3 * (size_t)size,
        .indices = (int32_t *)room + 4 * (size_t)size,
        .spare = (int32_t *)room + 5 * (size_t)size,
    };
}

/* Whether there is anything to choose from. If not, it records why. */
static TEAMED bool is_sound(struct candidates *candidates, pyllm_sampling *sampling) {
    if (candidates->is_peak_stale)
        candidates->peak = candidates->selection->peak(candidates->logits, candidates->count);
    candidates->is_peak_stale = false;
    sampling->fault = isfinite(candidates->peak) ? PYLLM_FAULT_NONE
                      : isnan(candidates->peak)  ? PYLLM_FAULT_NAN
                      : candidates->peak > 0     ? PYLLM_FAULT_INFINITY
                                                 : PYLLM_FAULT_NO_CANDIDATES;
    return sampling->fault == PYLLM_FAULT_NONE;
}

static TEAMED void hand_back(struct candidates *candidates, pyllm_sampling *sampling) {
    drop_absent(candidates);
    sampling->candidate_count = candidates->count;
    TOGETHER(index, candidates->count) {
        sampling->candidate_logits[index] = candidates->logits[index];
        sampling->candidate_tokens[index] = token_at(candidates, index);
    }
}

static TEAMED void score(struct candidates *candidates, pyllm_sampling *sampling) {
    float best = log_of_best(weigh(candidates));
    TOGETHER(token, sampling->all_scores ? candidates->vocabulary_size : 0) {
        int32_t index = index_of(candidates, token);
        sampling->all_scores[token] = index < 0 ? -INFINITY : candidates->logits[index] - candidates->peak + best;
    }
    int32_t ranked = sampling->score_count > 1 ? rank_best(candidates, sampling->score_count - 1) : 0;
    TOGETHER(entry, sampling->score_count) {
        int32_t *token = &sampling->scored_tokens[entry];
        if (entry > 0)
            *token = entry <= ranked ? token_at(candidates, candidates->indices[entry - 1]) : -1;
        int32_t index = index_of(candidates, entry == 0 && *token < 0 ? sampling->token : *token);
        sampling->scores[entry] = index < 0 ? -INFINITY : candidates->logits[index] - candidates->peak + best;
    }
}

TEAMED void run_chain(struct candidates candidates, pyllm_sampling *sampling) {
    sampling->token = -1;
    sampling->candidate_count = 0;
    sampling->next_state = sampling->state;
    if (!is_sound(&candidates, sampling))
        return;
    struct candidates original = candidates;
    for (int32_t index = 0; index < sampling->sampler_count && sampling->token < 0; index++) {
        apply(&candidates, &sampling->samplers[index], sampling);
        if (sampling->token < 0 && !is_sound(&candidates, sampling))
            return;
    }
    if (sampling->token < 0 && sampling->candidate_tokens)
        hand_back(&candidates, sampling);
    if (sampling->score_count || sampling->all_scores)
        score(&original, sampling);
}
