"""How a chain runs: in the graph up to its first Python sampler, and on the host from there."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend
from pyllm._runtime import Chain, Samplers, Sampling
from pyllm.errors import SamplingError
from pyllm.samplers.functions import Function
from pyllm.samplers.grammar import Progress
from pyllm.samplers.sampler import Description

_WITH_STATE = ("mask", "mirostat", "mirostat_2", "adaptive_p")


@dataclass(frozen=True, eq=False)
class Candidates:
    """The tokens that a chain lets through, likeliest first."""

    tokens: NDArray[np.int32]
    logits: NDArray[np.float32]
    probabilities: NDArray[np.float32]
    """Among these alone."""

    @staticmethod
    def _of(sampling: Sampling) -> Candidates:
        tokens, logits = sampling.candidates()
        order = np.argsort(-logits, kind="stable")
        weights = np.exp(logits[order].astype(np.float64) - logits.max())
        return Candidates(tokens[order], logits[order], (weights / weights.sum()).astype(np.float32))

    def __len__(self) -> int:
        return len(self.tokens)


class Outcome(NamedTuple):
    token: int | None
    sampling: Sampling
    """The last one that ran."""


class Pipeline:
    """A chain that is ready to run: runs of built-in samplers, with Python ones between them.

    Only `commit` changes anything, so a step can fail or be repeated.
    """

    def __init__(
        self,
        size: int,
        steps: Sequence[Description | Function],
        grammars: Sequence[Progress],
        memory: Chain,
        completion: int,
    ) -> None:
        self.vocabulary_size = size
        self.memory = memory
        functions = [step for step in steps if isinstance(step, Function)]
        runs: list[list[Description]] = [[]]
        for step in steps:
            if isinstance(step, Function):
                runs.append([])
            else:
                runs[-1].append(step)
        self._first, *later = (Samplers(size, run, completion) for run in runs)
        self._later = list(zip(functions, later, strict=True))
        self._grammars = grammars
        self._first_steps = runs[0]
        self.can_run_ahead = not functions and not any(step["kind"] in _WITH_STATE for step in runs[0])
        """It needs nothing but the tokens so far, so one step can choose for several places."""
        # Where such a grammar allows one token, the logits cannot matter.
        is_decisive = len(grammars) == 1 and not functions and runs[0][0]["kind"] == "mask"
        self._decisive = grammars[0] if is_decisive else None

    @property
    def must_end(self) -> bool:
        """Whether a grammar allows no more text, and none needs more."""
        return any(progress.matcher.must_end for progress in self._grammars) and all(
            progress.matcher.may_end for progress in self._grammars
        )

    def begin(self, top: int | None = None) -> Sampling:
        """The part for the graph, with scores if there is a `top`. From now on the masks are being computed."""
        return Sampling(self._first, self.memory, tuple([progress.start_mask() for progress in self._grammars]), top)

    def finish(self, sampling: Sampling) -> Outcome:
        """The rest, once the part that `begin` gave has run."""
        for progress in self._grammars:
            progress.check_mask()
        token = _token_of(sampling, "")
        for function, samplers in self._later:
            logits = self._logits_of(sampling)
            (sampling := Sampling(samplers, self.memory)).run(_host(), function(self.memory, logits))
            token = _token_of(sampling, f" after the sampler {function.name}")
        for progress in self._grammars if self._later else ():
            progress.check_mask(token)
        return Outcome(token, sampling)

    def begin_ahead(self, guesses: Sequence[int], top: int | None = None) -> list[Sampling]:
        """For the place after each guess. Once the guesses up to it are committed, `catch_up` makes that a `begin`."""
        if not self.can_run_ahead:
            nothing = Samplers(self.vocabulary_size, [])
            return [Sampling(nothing, Chain()) for _ in guesses]
        memory, samplings = self.memory.copy(), []
        for token in guesses:
            memory.accept(token, memory.state)
            samplings.append(Sampling(self._first, memory, (), top))
        return samplings

    def begin_guess(self, guesses: Sequence[int]) -> Sampling:
        """For a draft model, after its guesses. With the same random numbers, models that agree choose alike."""
        memory = self.memory.copy()
        for token in guesses:
            memory.accept(token, memory.state)
        return Sampling(self._guessing, memory)

    def catch_up(self, ahead: Sampling, top: int | None = None) -> Sampling:
        if self.can_run_ahead:
            return ahead
        _token_of(ahead, "")
        (sampling := self.begin(top)).run(_host(), self._logits_of(ahead))
        return sampling

    def run_on_host(self, logits: NDArray[np.float32]) -> Outcome:
        (sampling := self.begin()).run(_host(), logits)
        return self.finish(sampling)

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as they are certain whatever the model says."""
        return self._decisive.matcher.forced_tokens() if self._decisive else []

    def force(self, token: int) -> Outcome:
        """Runs the samplers on a forced token alone, because those that steer learn from it too."""
        assert self._decisive is not None
        self._decisive.matcher.mask[token // 32] = 1 << token % 32
        sampling = Sampling(self._first, self.memory)
        sampling.run(_host(), np.zeros(1, np.float32), np.array([token], np.int32))
        return Outcome(_token_of(sampling, ""), sampling)

    def commit(self, outcome: Outcome) -> int:
        """Accepts a chosen token."""
        assert outcome.token is not None
        for progress in self._grammars:
            progress.accept(outcome.token)
        self.memory.accept(outcome.token, outcome.sampling.next_state)
        return outcome.token

    def conclude(self, outcome: Outcome) -> int | Candidates:
        return Candidates._of(outcome.sampling) if outcome.token is None else self.commit(outcome)

    @functools.cached_property
    def _guessing(self) -> Samplers:
        if self.can_run_ahead:
            return self._first
        shaping = [step for step in self._first_steps if step["kind"] in ("bias", "penalties", "dry")]
        return Samplers(self.vocabulary_size, [*shaping, {"kind": "greedy"}])

    def _logits_of(self, sampling: Sampling) -> NDArray[np.float32]:
        tokens, survivors = sampling.candidates()
        logits = np.full(self.vocabulary_size, -np.inf, np.float32)
        logits[tokens] = survivors
        return logits


def _token_of(sampling: Sampling, place: str) -> int | None:
    try:
        return sampling.token
    except SamplingError as error:
        raise SamplingError(f"cannot choose a token{place}, because {error}") from None


@functools.cache
def _host() -> Backend:
    return Backend(None, 1)
