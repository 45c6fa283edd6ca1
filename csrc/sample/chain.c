#include "sample/chain.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "sample/samplers.h"

static sampler_function *const functions[PYLLM_SAMPLER_KIND_COUNT] = {
    [PYLLM_SAMPLER_MASK] = apply_mask,
    [PYLLM_SAMPLER_BIAS] = apply_bias,
    [PYLLM_SAMPLER_PENALTIES] = apply_penalties,
    [PYLLM_SAMPLER_DRY] = apply_dry,
    [PYLLM_SAMPLER_TOP_N_SIGMA] = apply_top_n_sigma,
    [PYLLM_SAMPLER_TOP_K] = apply_top_k,
    [PYLLM_SAMPLER_TYPICAL] = apply_typical,
    [PYLLM_SAMPLER_TOP_P] = apply_top_p,
    [PYLLM_SAMPLER_MIN_P] = apply_min_p,
    [PYLLM_SAMPLER_XTC] = apply_xtc,
    [PYLLM_SAMPLER_TEMPERATURE] = apply_temperature,
    [PYLLM_SAMPLER_GREEDY] = choose_greedily,
    [PYLLM_SAMPLER_DIST] = choose_at_random,
    [PYLLM_SAMPLER_MIROSTAT] = choose_by_mirostat,
    [PYLLM_SAMPLER_MIROSTAT_2] = choose_by_mirostat_2,
    [PYLLM_SAMPLER_ADAPTIVE_P] = choose_by_adaptive_p,
};

/* Only what could lead outside memory: any other number gives some token, or a fault. */
static pyllm_status check_sampler(const pyllm_sampler *sampler) {
    REQUIRE((unsigned)sampler->kind < PYLLM_SAMPLER_KIND_COUNT, "sample: there is no sampler of kind %d",
            sampler->kind);
    if (sampler->kind == PYLLM_SAMPLER_MASK)
        REQUIRE(sampler->mask, "sample: a mask is missing");
    if (sampler->kind == PYLLM_SAMPLER_BIAS && sampler->bias.count > 0)
        REQUIRE(sampler->bias.tokens && sampler->bias.values, "sample: a bias lacks its tokens or its values");
    if (sampler->kind == PYLLM_SAMPLER_DRY && sampler->dry.breaker_count > 0)
        REQUIRE(sampler->dry.breakers && sampler->dry.breaker_width >= 1, "sample: the breakers have no tokens");
    return PYLLM_OK;
}

pyllm_status check_sampling(const pyllm_sampling *sampling) {
    int32_t vocabulary_size = sampling->vocabulary_size;
    REQUIRE(vocabulary_size >= 1 && vocabulary_size <= MAX_VOCABULARY,
            "sample: a vocabulary has from 1 to %d tokens, not %d", MAX_VOCABULARY, vocabulary_size);
    REQUIRE(sampling->sampler_count >= 0 && (sampling->samplers || !sampling->sampler_count),
            "sample: the samplers are missing");
    for (int32_t index = 0; index < sampling->sampler_count; index++)
        TRY(check_sampler(&sampling->samplers[index]));
    REQUIRE(sampling->history_length >= 0 && (sampling->history || !sampling->history_length),
            "sample: the history is missing");
    REQUIRE(!sampling->candidate_tokens == !sampling->candidate_logits, "sample: candidates need tokens and logits");
    REQUIRE(sampling->score_count >= 0 && sampling->score_count <= 1 + PYLLM_MAX_RANKED,
            "sample: at most %d of the likeliest tokens can be scored", PYLLM_MAX_RANKED);
    if (sampling->score_count)
        REQUIRE(sampling->scores && sampling->scored_tokens && sampling->scored_tokens[0] >= -1 &&
                    sampling->scored_tokens[0] < vocabulary_size,
                "sample: the token to score is missing, or outside the vocabulary");
    return PYLLM_OK;
}

size_t sampling_scratch_bytes(int32_t vocabulary_size) {
    return (5 * (size_t)vocabulary_size + larger(2 * (int64_t)vocabulary_size, LONGEST_REPEAT)) * sizeof(float);
}

static struct candidates whole_vocabulary(const struct selection *selection, int32_t size, const float *logits,
                                          void *scratch) {
    float *room = scratch;
    return (struct candidates){
        selection,
        size,
        size,
        logits,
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
static bool is_sound(struct candidates *candidates, pyllm_sampling *sampling) {
    if (candidates->is_peak_stale)
        candidates->peak = candidates->selection->peak(candidates->logits, candidates->count);
    candidates->is_peak_stale = false;
    sampling->fault = isfinite(candidates->peak) ? PYLLM_FAULT_NONE
                      : isnan(candidates->peak)  ? PYLLM_FAULT_NAN
                      : candidates->peak > 0     ? PYLLM_FAULT_INFINITY
                                                 : PYLLM_FAULT_NO_CANDIDATES;
    return sampling->fault == PYLLM_FAULT_NONE;
}

static void hand_back(struct candidates *candidates, pyllm_sampling *sampling) {
    drop_absent(candidates);
    sampling->candidate_count = candidates->count;
    memcpy(sampling->candidate_logits, candidates->logits, candidates->count * sizeof(float));
    for (int32_t index = 0; index < candidates->count; index++)
        sampling->candidate_tokens[index] = token_at(candidates, index);
}

static void score(struct candidates *candidates, pyllm_sampling *sampling) {
    float best = log_of_best(weigh(candidates));
    for (int32_t token = 0; sampling->all_scores && token < candidates->vocabulary_size; token++) {
        int32_t index = index_of(candidates, token);
        sampling->all_scores[token] = index < 0 ? -INFINITY : candidates->logits[index] - candidates->peak + best;
    }
    int32_t ranked = sampling->score_count > 1 ? rank_best(candidates, sampling->score_count - 1) : 0;
    for (int32_t entry = 0; entry < sampling->score_count; entry++) {
        int32_t *token = &sampling->scored_tokens[entry];
        if (entry > 0)
            *token = entry <= ranked ? token_at(candidates, candidates->indices[entry - 1]) : -1;
        int32_t index = index_of(candidates, entry == 0 && *token < 0 ? sampling->token : *token);
        sampling->scores[entry] = index < 0 ? -INFINITY : candidates->logits[index] - candidates->peak + best;
    }
}

static void run_chain(struct candidates candidates, pyllm_sampling *sampling) {
    sampling->token = -1;
    sampling->candidate_count = 0;
    sampling->next_state = sampling->state;
    if (!is_sound(&candidates, sampling))
        return;
    struct candidates original = candidates;
    for (int32_t index = 0; index < sampling->sampler_count && sampling->token < 0; index++) {
        functions[sampling->samplers[index].kind](&candidates, &sampling->samplers[index], sampling);
        if (sampling->token < 0 && !is_sound(&candidates, sampling))
            return;
    }
    if (sampling->token < 0 && sampling->candidate_tokens)
        hand_back(&candidates, sampling);
    if (sampling->score_count || sampling->all_scores)
        score(&original, sampling);
}

void sample_row(const struct selection *selection, const pyllm_tensor *node, struct row row) {
    pyllm_sampling *sampling = row.step->samplings[row.index];
    run_chain(whole_vocabulary(selection, sampling->vocabulary_size, input_row(node, 0, row), row.scratch), sampling);
    *(int32_t *)result_row(node, row) = sampling->token;
}

pyllm_status pyllm_sample(const pyllm_backend *backend, pyllm_sampling *sampling, const float *logits,
                          const int32_t *tokens, int32_t count) {
    TRY(check_sampling(sampling));
    int32_t vocabulary_size = sampling->vocabulary_size;
    REQUIRE(tokens ? count >= 0 : count == vocabulary_size, "sample: %d logits do not fit a vocabulary of %d", count,
            vocabulary_size);
    for (int32_t index = 0; tokens && index < count; index++)
        REQUIRE(tokens[index] > (index ? tokens[index - 1] : -1) && tokens[index] < vocabulary_size,
                "sample: the tokens must ascend, within the vocabulary");
    void *scratch = malloc(sampling_scratch_bytes(vocabulary_size));
    if (!scratch)
        return FAIL_NO_MEMORY("sampling");
    struct candidates candidates = whole_vocabulary(backend->selection, vocabulary_size, logits, scratch);
    candidates.tokens = tokens;
    candidates.count = count;
    run_chain(candidates, sampling);
    free(scratch);
    return PYLLM_OK;
}
