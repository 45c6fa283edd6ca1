"""Every sampler again, in float64 and by sorting. A filter maps logits to logits, with minus infinity for "gone"."""

import numpy as np

from pyllm import samplers


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def best_first(logits):
    return np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]


def only(logits, tokens):
    return np.where(np.isin(np.arange(len(logits)), tokens), logits, -np.inf)


def entropy(logits):
    shares = softmax(logits)
    return -(shares[shares > 0] * np.log(shares[shares > 0])).sum()


def recent(history, last_n):
    return list(history if last_n < 0 else history[max(len(history) - last_n, 0) :])


def heated(logits, temperature):
    return logits / temperature if temperature > 1e-10 else only(logits, best_first(logits)[:1])


def dry(sampler, logits, history):
    window, breakers = recent(history, sampler.last_n), [list(breaker) for breaker in sampler.sequence_breakers]
    found = [(at, at + len(b)) for b in breakers for at in range(len(window)) if window[at : at + len(b)] == b]
    limit, longest = len(window) - max(found, default=(0, 0))[1], {}
    for at in range(1, len(window)):
        length = max(n for n in range(min(at, limit) + 1) if window[at - n : at] == window[len(window) - n :])
        longest[window[at]] = max(longest.get(window[at], 0), length)
    result = logits.copy()
    for token, length in longest.items():
        if length >= sampler.allowed_length and [token] not in breakers:
            result[token] -= sampler.multiplier * sampler.base ** (length - sampler.allowed_length)
    return result


def filtered(sampler, logits, history=()):
    """XTC counts as always striking."""
    order, shares = best_first(logits), softmax(logits)
    least = max(getattr(sampler, "min_keep", 1), 1)
    match sampler:
        case samplers.TopK(k):
            return only(logits, order[: k if k > 0 else None])
        case samplers.TopP(p):
            count = (np.cumsum(shares[order]) < p - 1e-12).sum() + 1
            return logits if p == 1 else only(logits, order[: max(count, least)])
        case samplers.MinP(p):
            return only(logits, order[: max((shares >= p * shares.max()).sum(), least)])
        case samplers.Typical(p):
            surprise = logits.max() - logits - np.log(shares.max())
            order = best_first(-np.abs(surprise - entropy(logits)))
            count = (np.cumsum(shares[order]) <= p + 1e-12).sum() + 1
            return logits if p == 1 else only(logits, order[: max(count, least)])
        case samplers.TopNSigma(n):
            return logits if n <= 0 else np.where(logits >= logits.max() - n * logits[order].std(), logits, -np.inf)
        case samplers.XTC(_, threshold):
            rest = order[max((shares[order] >= threshold).sum() - 1, 0) :]
            return only(logits, rest) if len(rest) >= least else logits
        case samplers.Temperature(temperature):
            return heated(logits, temperature)
        case samplers.DynamicTemperature(temperature, spread, exponent):
            if len(order) == 1:
                return logits
            evenness = entropy(logits) / np.log(len(order))
            return heated(
                logits, np.interp(evenness**exponent, [0, 1], [max(temperature - spread, 0), temperature + spread])
            )
        case samplers.LogitBias(biases):
            return logits + [biases.get(token, 0) for token in range(len(logits))]
        case samplers.Penalties(repeat, frequency, presence, last_n):
            counts = np.bincount(np.array(recent(history, last_n), int), minlength=len(logits))
            scaled = np.where(logits > 0, logits / repeat, logits * repeat)
            return np.where(counts > 0, scaled - counts * frequency - presence, logits)
        case samplers.DRY():
            return dry(sampler, logits, history)


class Chooser:
    """Gives the probability of each token, and then learns which was chosen."""

    def __init__(self, sampler):
        self.sampler, self.mu = sampler, 2 * getattr(sampler, "tau", 0)
        if isinstance(sampler, samplers.AdaptiveP):
            self.sum, self.weight = sampler.target / (1 - sampler.decay), 1 / (1 - sampler.decay)

    def distribution(self, logits):
        order, shares = best_first(logits), softmax(logits)
        match self.sampler:
            case samplers.Greedy():
                return softmax(only(logits, order[:1]))
            case samplers.Dist():
                return shares
            case samplers.Mirostat(m=m):
                top = shares[order[:m]]
                ranks = np.log(np.arange(2, len(top) + 1) / np.arange(1, len(top)))
                s = ranks @ np.log(top[:-1] / top[1:]) / (ranks @ ranks)
                k = ((s - 1) * 2**self.mu / (1 - len(logits) ** (1 - s))) ** (1 / s)
                return softmax(only(logits, order[: max(int(k), 1)]))
            case samplers.MirostatV2():
                return softmax(only(logits, order[: max((shares >= 2**-self.mu).sum(), 1)]))
            case samplers.AdaptiveP(target):
                miss = np.abs(shares - np.clip(2 * target - self.sum / self.weight, 0, 1)) / 0.3
                return softmax(only(5 - 10 * miss**2 / (1 + miss), order))

    def learn(self, logits, token):
        """Returns the new state."""
        if isinstance(self.sampler, samplers.AdaptiveP):
            self.sum = softmax(logits)[token] + self.sampler.decay * self.sum
            self.weight = 1 + self.sampler.decay * self.weight
            return self.sum / self.weight
        self.mu -= self.sampler.eta * (-np.log2(self.distribution(logits)[token]) - self.sampler.tau)
        return self.mu
