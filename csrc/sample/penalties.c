/* The samplers that move the logits of particular tokens. They take time by the history, not by the vocabulary. */
#include "sample/samplers.h"

void apply_bias(struct candidates *candidates, const pyllm_sampler *sampler, UNUSED pyllm_sampling *sampling) {
    for (int32_t entry = 0; entry < sampler->bias.count; entry++) {
        int32_t index = index_of(candidates, sampler->bias.tokens[entry]);
        if (index >= 0)
            editable_logits(candidates)[index] += sampler->bias.values[entry];
    }
}

/* The latest tokens of the history. */
struct window {
    const int32_t *tokens;
    int32_t length;
};

static struct window latest(const pyllm_sampling *sampling, int32_t most) {
    int32_t length = smaller(larger(most, 0), sampling->history_length);
    return (struct window){length ? sampling->history + sampling->history_length - length : NULL, length};
}

/* Visits the candidate, if any, for each token of a window. */
#define EACH_CANDIDATE_IN(window, index)                    \
    for (int32_t at = 0, index; at < (window).length; at++) \
        if ((index = index_of(candidates, (window).tokens[at])) >= 0)

void apply_penalties(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    const pyllm_penalty_options *options = &sampler->penalties;
    if (options->repetition == 1 && options->frequency == 0 && options->presence == 0)
        return;
    struct window window = latest(sampling, options->window);
    int32_t *counts = candidates->indices;
    EACH_CANDIDATE_IN(window, index) { counts[index] = 0; }
    EACH_CANDIDATE_IN(window, index) { counts[index]++; }
    EACH_CANDIDATE_IN(window, index) {
        if (!counts[index])
            continue;
        float *logit = &editable_logits(candidates)[index];
        *logit = *logit > 0 ? *logit / options->repetition : *logit * options->repetition;
        *logit -= counts[index] * options->frequency + options->presence;
        counts[index] = 0;
    }
}

/* The length of the longest breaker that some tokens start with, or 0. */
static int32_t breaker_at(const pyllm_dry_options *options, const int32_t *tokens, int32_t count) {
    int64_t width = options->breaker_width, row = 0, longest = 0;
    for (int64_t end = options->breaker_count; row < end;) {
        int64_t middle = (row + end) / 2;
        if (options->breakers[middle * width] < tokens[0])
            row = middle + 1;
        else
            end = middle;
    }
    for (; row < options->breaker_count && options->breakers[row * width] == tokens[0]; row++) {
        const int32_t *breaker = options->breakers + row * width;
        int32_t length = 1;
        while (length < smaller(width, count) && breaker[length] == tokens[length])
            length++;
        if (length == width || breaker[length] < 0)
            longest = larger(longest, length);
    }
    return longest;
}

static int32_t tokens_since_breaker(const pyllm_dry_options *options, struct window window) {
    for (int32_t count = 1; count <= window.length; count++) {
        int32_t length = breaker_at(options, window.tokens + window.length - count, count);
        if (length)
            return count - length;
    }
    return window.length;
}

/* Finds for each candidate the longest end of the window, up to `limit`, that it has followed before. This is
 * Gusfield's Z algorithm, run backwards: within a stretch that is known to equal the end, earlier results hold again.
 */
static void measure_repeats(struct candidates *candidates, struct window window, int32_t limit, int32_t *repeats) {
    const int32_t *last = window.tokens + window.length - 1;
    int32_t *matches = candidates->spare, known_from = 0, known_to = 0;
    EACH_CANDIDATE_IN(window, index) { repeats[index] = -1; }
    for (int32_t shift = 1; shift < window.length; shift++) {
        int32_t length = shift < known_to ? smaller(matches[shift - known_from], known_to - shift) : 0;
        while (length < smaller(limit, window.length - shift) && last[-length] == last[-shift - length])
            length++;
        if (shift + length > known_to)
            known_from = shift, known_to = shift + length;
        if (shift < limit)
            matches[shift] = length;
        int32_t follower = index_of(candidates, last[1 - shift]);
        if (follower >= 0)
            repeats[follower] = larger(repeats[follower], length);
    }
}

/* Decisive, yet finite at any temperature: a grammar may leave nothing else to choose. */
static const double LARGEST_PENALTY = 1e25;

void apply_dry(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    const pyllm_dry_options *options = &sampler->dry;
    struct window window = latest(sampling, options->window);
    if (options->multiplier == 0 || window.length == 0)
        return;
    int32_t *repeats = candidates->indices;
    measure_repeats(candidates, window, smaller(tokens_since_breaker(options, window), LONGEST_REPEAT), repeats);
    EACH_CANDIDATE_IN(window, index) {
        double excess = (double)repeats[index] - larger(options->allowed_length, 0);
        if (excess >= 0 && !breaker_at(options, &window.tokens[at], 1))
            editable_logits(candidates)[index] -=
                fmin(options->multiplier * pow(options->base, excess), LARGEST_PENALTY);
        repeats[index] = -1;
    }
}
