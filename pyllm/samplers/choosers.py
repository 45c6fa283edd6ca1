"""The samplers that choose a token, and so end a chain. Without a `seed`, each chain draws a fresh one."""

from pyllm._runtime import MAX_RANKED
from pyllm.arguments import integer, number
from pyllm.samplers.sampler import Description, Sampler, Vocabulary, parameter, seed


class Chooser(Sampler):
    @property
    def _first_state(self) -> float:
        return 0


class Greedy(Chooser):
    """Chooses the likeliest token, and of equal ones the lowest id."""

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "greedy"}


class Dist(Chooser):
    """Draws a token by its probability."""

    seed: int | None = parameter(seed, default=None)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "dist"}


class _SteersSurprise(Chooser):
    _follows_history = True

    tau: float = parameter(number, default=5.0)
    eta: float = parameter(number, default=0.1)
    seed: int | None = parameter(seed, default=None, kw_only=True)

    @property
    def _first_state(self) -> float:
        return 2 * self.tau


class Mirostat(_SteersSurprise):
    """Draws from a top-k that keeps the surprise near `tau` bits, learning at rate `eta` from the best `m` tokens."""

    m: int = parameter(integer, 2, MAX_RANKED, default=100)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "mirostat", "target": self.tau, "rate": self.eta, "fitted": self.m}


class MirostatV2(_SteersSurprise):
    """Draws from the tokens below a limit of surprise, which moves at rate `eta` to keep that near `tau` bits."""

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "mirostat_2", "target": self.tau, "rate": self.eta, "fitted": 0}


class AdaptiveP(Chooser):
    """Prefers tokens whose probability is near `target`, making up for the last 1 / (1 - `decay`) choices."""

    _follows_history = True

    target: float = parameter(number, 0, 1)
    decay: float = parameter(number, 0, 0.99, default=0.9)
    seed: int | None = parameter(seed, default=None, kw_only=True)

    @property
    def _first_state(self) -> float:
        return self.target

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {"kind": "adaptive_p", "target": self.target, "rate": 1 - self.decay, "fitted": 0}
