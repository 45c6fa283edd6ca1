/* The samplers that choose a token. */
#include "sample/samplers.h"

TEAMED void choose_greedily(struct candidates *candidates, UNUSED const pyllm_sampler *sampler,
                            pyllm_sampling *sampling) {
    select_above(candidates, candidates->logits, candidates->peak);
    sampling->token = token_at(candidates, candidates->indices[0]);
}

struct choice {
    int32_t index;
    double probability;
};

static TEAMED struct choice draw(struct candidates *candidates, const pyllm_sampler *sampler,
                                 pyllm_sampling *sampling) {
    int64_t total = weigh(candidates), rest = smaller(random_share(sampler, sampling) * total, total - 1);
    /* Each thread searches a run of its own, and the others find nothing. */
    int32_t run = divide_up(candidates->count, team_size()), first = team_rank() * run;
    int32_t end = smaller(first + run, candidates->count), index = first;
    int64_t own = 0;
    for (int32_t at = first; at < end; at++)
        own += amount_of(candidates->weights[at]);
    bool is_earlier = (rest -= team_sum_before(own)) < 0;
    while (!is_earlier && index < end && (rest -= amount_of(candidates->weights[index])) >= 0)
        index++;
    index = team_sum(!is_earlier && index < end ? index : 0);
    sampling->token = token_at(candidates, index);
    return (struct choice){index, (double)amount_of(candidates->weights[index]) / total};
}

TEAMED void choose_at_random(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    draw(candidates, sampler, sampling);
}

/* Mirostat (Basu and others, 2021) steers the surprise of the chosen tokens towards a target. */
static TEAMED void draw_and_steer(struct candidates *candidates, const pyllm_sampler *sampler,
                                  pyllm_sampling *sampling) {
    double surprise = -log2(draw(candidates, sampler, sampling).probability);
    sampling->next_state = sampling->state - sampler->feedback.rate * (surprise - sampler->feedback.target);
}

/* The exponent of Zipf's law that best fits the steps between the best logits. NaN for a single candidate. */
static TEAMED double zipf_exponent(struct candidates *candidates, int32_t fitted) {
    int32_t ranked = rank_best(candidates, smaller(fitted, PYLLM_MAX_RANKED));
    double products = 0, squares = 0;
    for (int32_t rank = 1; rank < ranked; rank++) {
        double step = log1p(1.0 / rank);
        products +=
            step * (candidates->logits[candidates->indices[rank - 1]] - candidates->logits[candidates->indices[rank]]);
        squares += step * step;
    }
    return products / squares;
}

TEAMED void choose_by_mirostat(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    double exponent = zipf_exponent(candidates, sampler->feedback.fitted), excess = exponent - 1;
    double log_size = log((double)candidates->vocabulary_size),
           harmonic = excess ? -expm1(-excess * log_size) / excess : log_size;
    keep_best(candidates, fmin(pow(exp2(sampling->state) / harmonic, 1 / exponent), (double)candidates->count));
    draw_and_steer(candidates, sampler, sampling);
}

TEAMED void choose_by_mirostat_2(struct candidates *candidates, const pyllm_sampler *sampler,
                                 pyllm_sampling *sampling) {
    double floor = candidates->peak - log_of_best(weigh(candidates)) - sampling->state * M_LN2;
    keep(candidates, select_above(candidates, candidates->logits, floor), candidates->logits, 1);
    draw_and_steer(candidates, sampler, sampling);
}

/* Adaptive-p's curve: how far from its aim a probability starts to be penalised in earnest, and how steeply. */
static const double AIM_WIDTH = 0.3, AIM_STEEPNESS = 10;

TEAMED void choose_by_adaptive_p(struct candidates *candidates, const pyllm_sampler *sampler,
                                 pyllm_sampling *sampling) {
    drop_absent(candidates);
    /* It aims as far to one side of the target as its choices have been to the other. */
    double aim = fmin(fmax(2 * sampler->feedback.target - sampling->state, 0.0), 1.0), total = weigh(candidates);
    float *logits = editable_logits(candidates), *probabilities = candidates->keys;
    TOGETHER(index, candidates->count) {
        probabilities[index] = candidates->weights[index] / total;
        double miss = fabs(probabilities[index] - aim) / AIM_WIDTH;
        logits[index] = -AIM_STEEPNESS * miss * miss / (1 + miss);
    }
    candidates->peak = candidates->selection->peak(logits, candidates->count);
    double chosen = probabilities[draw(candidates, sampler, sampling).index];
    sampling->next_state = sampling->state + sampler->feedback.rate * (chosen - sampling->state);
}
