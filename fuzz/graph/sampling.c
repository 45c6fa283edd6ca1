/* Chains of samplers. Their arrays are as long as their counts say, but any value may be wrong. */
#include "trial.h"

static int32_t *any_tokens(struct trial *trial, int count, int32_t vocabulary_size) {
    int32_t *tokens = allocate(trial, count * sizeof *tokens);
    for (int index = 0; index < count; index++)
        tokens[index] = draw(&trial->choices.random) % smaller(vocabulary_size, 4);
    if (count)
        tokens[below(&trial->choices, count)] = usually(&trial->choices, vocabulary_size - 1);
    return tokens;
}

static pyllm_sampler any_sampler(struct trial *trial, pyllm_sampler_kind kind, int32_t size) {
    struct choices *choices = &trial->choices;
    pyllm_sampler sampler = {usually(choices, kind), any_index(choices, 4), .seed = below(choices, 256)};
    int count = below(choices, 4);
    switch (sampler.kind) {
    case PYLLM_SAMPLER_MASK:
        sampler.mask = random_values(trial, flip(choices) ? PYLLM_F32 : PYLLM_I32, divide_up(size, 32));
        break;
    case PYLLM_SAMPLER_BIAS:
        sampler.bias =
            (pyllm_bias_options){count, any_tokens(trial, count, size), random_values(trial, PYLLM_F32, count)};
        break;
    case PYLLM_SAMPLER_PENALTIES:
        sampler.penalties = (pyllm_penalty_options){any_index(choices, 40), 2 * any_fraction(choices),
                                                    any_fraction(choices), any_fraction(choices)};
        break;
    case PYLLM_SAMPLER_DRY:
        sampler.dry = (pyllm_dry_options){any_index(choices, 40),
                                          any_index(choices, 4),
                                          any_fraction(choices),
                                          1 + any_fraction(choices),
                                          count,
                                          2,
                                          any_tokens(trial, 2 * count, size)};
        break;
    case PYLLM_SAMPLER_TOP_K: sampler.k = any_index(choices, 100); break;
    case PYLLM_SAMPLER_XTC: sampler.xtc = (pyllm_xtc_options){any_fraction(choices), any_fraction(choices) / 16}; break;
    case PYLLM_SAMPLER_TEMPERATURE:
        sampler.temperature = (pyllm_temperature_options){any_fraction(choices), flip(choices) * any_fraction(choices),
                                                          any_fraction(choices)};
        break;
    case PYLLM_SAMPLER_MIROSTAT:
    case PYLLM_SAMPLER_MIROSTAT_2:
    case PYLLM_SAMPLER_ADAPTIVE_P:
        sampler.feedback =
            (pyllm_feedback_options){any_fraction(choices), any_fraction(choices), any_index(choices, 200)};
        break;
    default: sampler.p = any_fraction(choices);
    }
    return sampler;
}

pyllm_sampling *any_sampling(struct trial *trial, int32_t size) {
    struct choices *choices = &trial->choices;
    pyllm_sampling *sampling = allocate(trial, sizeof *sampling);
    int filters = below(choices, 4), count = filters + (below(choices, 4) < 3), length = below(choices, 30);
    pyllm_sampler *samplers = allocate(trial, count * sizeof *samplers);
    for (int index = 0; index < count; index++) {
        int first = index < filters ? 0 : PYLLM_SAMPLER_GREEDY;
        int end = index < filters ? PYLLM_SAMPLER_GREEDY : PYLLM_SAMPLER_KIND_COUNT;
        samplers[index] = any_sampler(trial, first + below(choices, end - first), size);
    }
    *sampling = (pyllm_sampling){
        size, samplers, count, any_tokens(trial, length, size), length, .state = 8 * any_fraction(choices)};
    if (flip(choices)) {
        sampling->candidate_tokens = allocate(trial, size * sizeof(int32_t));
        sampling->candidate_logits = allocate(trial, size * sizeof(float));
    }
    if ((sampling->score_count = ONE_OF(choices, int, 0, 0, 1, 5, PYLLM_MAX_RANKED))) {
        sampling->scored_tokens = allocate(trial, sampling->score_count * sizeof(int32_t));
        sampling->scores = allocate(trial, sampling->score_count * sizeof(float));
        sampling->scored_tokens[0] = usually(choices, -flip(choices));
        sampling->all_scores = flip(choices) ? allocate(trial, size * sizeof(float)) : NULL;
    }
    return sampling;
}

void digest_sampling(struct trial *trial, const pyllm_sampling *sampling) {
    expect(sampling->token >= -1 && sampling->token < sampling->vocabulary_size, "a token is in the vocabulary");
    digest(trial, &sampling->token, sizeof sampling->token);
    digest(trial, &sampling->fault, sizeof sampling->fault);
    digest(trial, sampling->scores, sampling->score_count * sizeof(float));
}
