/* The samplers that drop candidates, and temperature. */
#include "sample/samplers.h"

TEAMED void apply_mask(struct candidates *candidates, const pyllm_sampler *sampler, UNUSED pyllm_sampling *sampling) {
    float *logits = editable_logits(candidates);
    TOGETHER(index, candidates->count) {
        uint32_t token = token_at(candidates, index);
        const float outcomes[] = {-INFINITY, logits[index]}; /* a branch would be mispredicted */
        logits[index] = outcomes[sampler->mask[token / 32] >> token % 32 & 1];
    }
}

static TEAMED void keep_within(struct candidates *candidates, double distance, int32_t least) {
    int32_t selected = select_above(candidates, candidates->logits, candidates->peak - distance);
    keep(candidates, selected, candidates->logits, least);
}

TEAMED void apply_top_n_sigma(struct candidates *candidates, const pyllm_sampler *sampler,
                              UNUSED pyllm_sampling *sampling) {
    if (!(sampler->sigmas > 0))
        return;
    drop_absent(candidates);
    double sum = 0, squares = 0;
    TOGETHER(index, candidates->count) {
        double distance = (double)candidates->peak - candidates->logits[index];
        sum += distance;
        squares += distance * distance;
    }
    double mean = team_sum_reals(sum) / candidates->count;
    double variance = fmax(team_sum_reals(squares) / candidates->count - mean * mean, 0.0);
    keep_within(candidates, sampler->sigmas * sqrt(variance), 1);
}

TEAMED void apply_top_k(struct candidates *candidates, const pyllm_sampler *sampler, UNUSED pyllm_sampling *sampling) {
    if (sampler->k > 0)
        keep_best(candidates, sampler->k);
}

/* How far a drawn token's logit is below the peak, on average. The entropy is this minus log_of_best(). */
static TEAMED double expected_distance(const struct candidates *candidates, int64_t total) {
    double sum = 0;
    TOGETHER(index, candidates->count) {
        if (candidates->weights[index] >= 1)
            sum += (double)candidates->weights[index] * (candidates->peak - candidates->logits[index]);
    }
    return team_sum_reals(sum) / total;
}

TEAMED void apply_typical(struct candidates *candidates, const pyllm_sampler *sampler,
                          UNUSED pyllm_sampling *sampling) {
    if (!(sampler->p < 1))
        return;
    int64_t total = weigh(candidates);
    float typical = candidates->peak - expected_distance(candidates, total);
    TOGETHER(index, candidates->count) { candidates->keys[index] = -fabsf(candidates->logits[index] - typical); }
    int64_t wanted = (int64_t)(fmax(sampler->p, 0.0) * total) + 1;
    keep(candidates, select_best(candidates, candidates->keys, candidates->weights, wanted), candidates->keys,
         sampler->min_keep);
}

TEAMED void apply_top_p(struct candidates *candidates, const pyllm_sampler *sampler, UNUSED pyllm_sampling *sampling) {
    if (!(sampler->p < 1))
        return;
    double share = fmax(sampler->p, 0.0);
    int64_t total = weigh(candidates);
    /* Tokens this unlikely cannot fill what is left out even all together, and usually they are nearly all. */
    keep_within(candidates, log_of_best(total) + log(candidates->count / (1 - share)) + 0.01, sampler->min_keep);
    weigh(candidates);
    keep(candidates, select_best(candidates, candidates->logits, candidates->weights, ceil(share * total)),
         candidates->logits, sampler->min_keep);
}

TEAMED void apply_min_p(struct candidates *candidates, const pyllm_sampler *sampler, UNUSED pyllm_sampling *sampling) {
    if (sampler->p > 0)
        keep_within(candidates, -log(sampler->p), sampler->min_keep);
}

TEAMED void apply_xtc(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    if (!(random_share(sampler, sampling) < sampler->xtc.probability))
        return;
    drop_absent(candidates);
    int32_t likely = select_above(candidates, candidates->weights, sampler->xtc.threshold * weigh(candidates));
    if (likely < 2 || candidates->count - (likely - 1) < sampler->min_keep)
        return;
    int32_t dropped = select_best(candidates, candidates->logits, NULL, likely - 1);
    float *logits = editable_logits(candidates);
    TOGETHER(index, dropped) { logits[candidates->indices[index]] = -INFINITY; }
}

static TEAMED double dynamic_temperature(struct candidates *candidates, const pyllm_temperature_options *options) {
    drop_absent(candidates);
    if (candidates->count == 1)
        return 1;
    int64_t total = weigh(candidates);
    double evenness = (expected_distance(candidates, total) - log_of_best(total)) / log((double)candidates->count);
    double lowest = fmax(options->value - options->spread, 0.0), highest = options->value + options->spread;
    return lowest + (highest - lowest) * pow(evenness, options->exponent);
}

/* Below this, a temperature only tells the highest logit from all others, so ties follow the greedy rule. */
static const float SMALLEST_TEMPERATURE = 1e-10f;

TEAMED void apply_temperature(struct candidates *candidates, const pyllm_sampler *sampler,
                              UNUSED pyllm_sampling *sampling) {
    const pyllm_temperature_options *options = &sampler->temperature;
    float temperature =
        fmin(options->spread > 0 ? dynamic_temperature(candidates, options) : options->value, (double)FLT_MAX);
    if (temperature < SMALLEST_TEMPERATURE) {
        keep_best(candidates, 1);
    } else if (temperature != 1) {
        float *logits = editable_logits(candidates);
        TOGETHER(index, candidates->count) { logits[index] /= temperature; }
    }
}
