#include "sample/host.h"

#include <stdlib.h>

#include "base/status.h"
#include "sample/chain.h"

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
