"""The samplers that drop candidates, and temperature. `min_keep` is the fewest that a filter leaves."""

from pyllm.arguments import integer, number
from pyllm.samplers.sampler import Description, Sampler, Vocabulary, count_or_all, parameter, seed


class TopK(Sampler):
    """Keeps the `k` likeliest tokens. 0 and -1 keep all."""

    k: int = parameter(count_or_all)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "top_k", "k": self.k}


class TopP(Sampler):
    """Keeps the likeliest tokens, until their probabilities add up to `p`."""

    p: float = parameter(number, 0, 1)
    min_keep: int = parameter(integer, default=0)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "top_p", "p": self.p, "min_keep": self.min_keep}


class MinP(Sampler):
    """Keeps the tokens that are at least `p` times as likely as the best."""

    p: float = parameter(number, 0, 1)
    min_keep: int = parameter(integer, default=0)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "min_p", "p": self.p, "min_keep": self.min_keep}


class Typical(Sampler):
    """Keeps the tokens whose surprise is nearest to the entropy, until their probabilities exceed `p`."""

    p: float = parameter(number, 0, 1)
    min_keep: int = parameter(integer, default=0)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "typical", "p": self.p, "min_keep": self.min_keep}


class TopNSigma(Sampler):
    """Keeps the tokens whose logits are within `n` standard deviations of the best. From -1 to 0 it keeps all."""

    n: float = parameter(number, -1)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "top_n_sigma", "sigmas": self.n}


class XTC(Sampler):
    """With some `probability`, drops all but the least likely of the tokens that reach `threshold`."""

    probability: float = parameter(number, 0, 1)
    threshold: float = parameter(number, 0, 1, default=0.1)
    min_keep: int = parameter(integer, default=0)
    seed: int | None = parameter(seed, default=None, kw_only=True)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "xtc", "probability": self.probability, "threshold": self.threshold, "min_keep": self.min_keep}


class Temperature(Sampler):
    """Divides the logits. 0 keeps only the best token."""

    temperature: float = parameter(number)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "temperature", "value": self.temperature, "spread": 0, "exponent": 1}


class DynamicTemperature(Sampler):
    """A temperature that rises with the entropy, from `range` below `temperature` to as much above."""

    temperature: float = parameter(number)
    range: float = parameter(number)
    exponent: float = parameter(number, default=1.0)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "temperature", "value": self.temperature, "spread": self.range, "exponent": self.exponent}
