/* The samplers that move the logits of particular tokens. They take time by the history, not by the vocabulary. */
#include "sample/samplers.h"

TEAMED void apply_bias(struct candidates *candidates, const pyllm_sampler *sampler, UNUSED pyllm_sampling *sampling) {
    const pyllm_bias_options *options = &sampler->bias;
    if (options->count <= 0)
        return;
    float *logits = editable_logits(candidates);
    /* A token's entries all go to one thread, which adds them in order. */
    TOGETHER(rank, team_size()) {
        for (int32_t entry = 0, index; entry < options->count; entry++)
            if (options->tokens[entry] % team_size() == rank &&
                (index = index_of(candidates, options->tokens[entry])) >= 0)
                logits[index] += options->values[entry];
    }
}

/* The latest tokens of the history. */
struct window {
    const int32_t *tokens;
    int32_t length;
};

static TEAMED struct window latest(const pyllm_sampling *sampling, int32_t most) {
    int32_t length = smaller(larger(most, 0), sampling->history_length);
    return (struct window){length ? sampling->history + sampling->history_length - length : NULL, length};
}

/* Visits the candidate, if any, for each token of a window. */
#define EACH_CANDIDATE_IN(window, index) \
    TOGETHER(at, (window).length)        \
    for (int32_t index = index_of(candidates, (window).tokens[at]); index >= 0; index = -1)

TEAMED void apply_penalties(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    const pyllm_penalty_options *options = &sampler->penalties;
    if (options->repetition == 1 && options->frequency == 0 && options->presence == 0)
        return;
    struct window window = latest(sampling, options->window);
    int32_t *counts = candidates->indices;
    float *logits = editable_logits(candidates);
    EACH_CANDIDATE_IN(window, index) { team_exchange(&counts[index], 0); }
    EACH_CANDIDATE_IN(window, index) { team_increment(&counts[index]); }
    EACH_CANDIDATE_IN(window, index) {
        int32_t count = team_exchange(&counts[index], 0);
        if (!count)
            continue;
        logits[index] = logits[index] > 0 ? logits[index] / options->repetition : logits[index] * options->repetition;
        logits[index] -= count * options->frequency + options->presence;
    }
}

/* The length of the longest breaker that some tokens start with, or 0. */
static TEAMED int32_t breaker_at(const pyllm_dry_options *options, const int32_t *tokens, int32_t count) {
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

/* The team looks back as many tokens at a time as it has threads. */
static TEAMED int32_t tokens_since_breaker(const pyllm_dry_options *options, struct window window) {
    for (int32_t done = 0; done < window.length; done += team_size()) {
        int32_t count = done + team_rank() + 1;
        int32_t length = count <= window.length ? breaker_at(options, window.tokens + window.length - count, count) : 0;
        if (!team_sum(length))
            continue;
        bool is_nearest = !team_sum_before(length) && length;
        return team_sum(is_nearest ? count - length : 0);
    }
    return window.length;
}

/* Finds for each candidate the longest end of the window, up to `limit`, that it has followed before, and returns
 * whether any is `wanted` tokens long. One thread does that by Gusfield's Z algorithm, run backwards: within a stretch
 * that is known to equal the end, earlier results hold again. */
static TEAMED bool measure_repeats(struct candidates *candidates, struct window window, int32_t limit, int32_t wanted,
                                   int32_t *repeats) {
    const int32_t *last = window.tokens + window.length - 1;
    int32_t *matches = candidates->spare, known_from = 0, known_to = 0, found = 0;
    EACH_CANDIDATE_IN(window, index) { team_exchange(&repeats[index], -1); }
    TOGETHER(before, window.length - 1) {
        int32_t shift = before + 1;
        int32_t length = shift < known_to ? smaller(matches[shift - known_from], known_to - shift) : 0;
        while (length < smaller(limit, window.length - shift) && last[-length] == last[-shift - length])
            length++;
        if (team_size() == 1 && shift + length > known_to)
            known_from = shift, known_to = shift + length;
        if (shift < limit)
            matches[shift] = length;
        int32_t follower = index_of(candidates, last[1 - shift]);
        if (follower >= 0)
            team_raise(&repeats[follower], length);
        found |= length >= wanted;
    }
    return team_sum(found);
}

/* Decisive, yet finite at any temperature: a grammar may leave nothing else to choose. */
static const double LARGEST_PENALTY = 1e25;

TEAMED void apply_dry(struct candidates *candidates, const pyllm_sampler *sampler, pyllm_sampling *sampling) {
    const pyllm_dry_options *options = &sampler->dry;
    struct window window = latest(sampling, options->window);
    if (options->multiplier == 0 || window.length == 0)
        return;
    int32_t *repeats = candidates->indices, allowed = larger(options->allowed_length, 0);
    int32_t limit = smaller(tokens_since_breaker(options, window), LONGEST_REPEAT);
    if (!measure_repeats(candidates, window, limit, allowed, repeats))
        return;
    float *logits = editable_logits(candidates);
    EACH_CANDIDATE_IN(window, index) {
        double excess = (double)team_exchange(&repeats[index], -1) - allowed;
        if (excess >= 0 && !breaker_at(options, &window.tokens[at], 1))
            logits[index] -= fmin(options->multiplier * pow(options->base, excess), LARGEST_PENALTY);
    }
}
