"""A small model that guesses for a large one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from pyllm._runtime import Samplers, Sampling, Sequence
from pyllm.engine.drafts import Drafter, DraftSource, Odds
from pyllm.engine.network import Entry, Network
from pyllm.engine.options import ContextSettings
from pyllm.engine.prefixes import Key, Prefixes
from pyllm.engine.request import Request
from pyllm.engine.runner import Runner
from pyllm.engine.work import Work
from pyllm.errors import ArgumentError, ContextFullError, OutOfMemoryError, SamplingError, StateError, UnsupportedError
from pyllm.nn import EncoderDecoder
from pyllm.text import Tokenizer

_EXPECTED_CHANCE = 0.7
_MEMORY = 0.99  # For each token. As its failures fade, a draft gets another try.
_TIME_MEMORY = 0.8
_LARGEST_PADDING = 1024
_MOST_UNREAD = 128  # In one of the target's steps. A long prompt would otherwise stall every stream.


class DraftModel(DraftSource):
    """Each model has one. It gets a cache of its own beside each runner that it serves, and uses that one's threads."""

    def __init__(self, network: Network, tokenizer: Tokenizer | None, settings: ContextSettings) -> None:
        self._network: Network | None = network
        self._tokenizer, self._settings, self._size = tokenizer, settings, network.config.vocabulary_size
        self._benches: weakref.WeakKeyDictionary[Runner, _Bench] = weakref.WeakKeyDictionary()
        self._matched: weakref.WeakSet[DraftModel] = weakref.WeakSet()

    def check_serves(self, target: DraftModel) -> None:
        if self._network is None or target._network is None:
            raise StateError("the draft model is closed" if self._network is None else "the model is closed")
        for network in (self._network, target._network):
            architecture = network.architecture
            if not network.generates or architecture.unmasks or isinstance(architecture, EncoderDecoder):
                name = network.checkpoint.architecture
                raise UnsupportedError(f"a draft model and its target must each continue a text, and {name} does not")
        if target not in self._matched:
            if difference := self._vocabulary_difference(target):
                raise ArgumentError(f"the draft model has another vocabulary: {difference}")
            self._matched.add(target)

    def drafter(self, request: Request, runner: Runner) -> Drafter | None:
        if (network := self._network) and runner not in self._benches:
            trace = functools.partial(network.trace, self._settings)
            self._benches[runner] = _Bench(Runner(trace, Entry(), runner.backend, self._settings))
        bench = self._benches.get(runner)
        return _Reader(request, bench) if bench else None

    def seconds_per_token(self, drafter: Drafter) -> float:
        return cast(_Reader, drafter).bench.seconds_per_token

    def guess(self, counts: Mapping[Drafter, int]) -> dict[Drafter, list[int]]:
        readers = cast(Mapping[_Reader, int], counts)
        next(iter(readers)).bench.guess(readers)
        return {reader: reader.guesses for reader in readers}

    def close(self) -> None:
        """Requests that are running go on with it, and those that wait do without."""
        self._network = None
        self._benches.clear()

    def _vocabulary_difference(self, target: DraftModel) -> str | None:
        """Models of one family may pad their matrices, and so their lists of tokens, to different sizes."""
        own, other = self._tokenizer, target._tokenizer
        if abs(self._size - target._size) > (_LARGEST_PADDING if own and other else 0):
            return f"it has {self._size:,} tokens, and the model {target._size:,}"
        if own and other:
            for token, (ours, theirs) in enumerate(zip(own._vocabulary.pieces, other._vocabulary.pieces, strict=False)):
                if ours != theirs and own.token_bytes(token) != other.token_bytes(token):
                    return f"its token {token} is {ours!r}, and the model's is {theirs!r}"
        return None


class _Bench:
    """The draft model's runner for one target."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.prefixes = runner, Prefixes(runner, None)
        self.greedy = Samplers(runner.output_width, [{"kind": "greedy"}])
        self.seconds_per_token = 0.0

    def guess(self, counts: Mapping[_Reader, int]) -> None:
        """Each step gives every reader one more guess. What goes wrong here only leaves fewer of them."""
        for reader in counts:
            reader.catch_up()
        guessing = list(counts)
        while guessing:
            works, started = [reader.work() for reader in guessing], time.perf_counter()
            try:
                self.runner.sample(works)
            except (ContextFullError, OutOfMemoryError):
                if self.prefixes.free_some():
                    continue
                for reader in guessing:
                    reader.give_up()
                return
            if all(len(work.tokens) <= 2 for work in works):
                self._note((time.perf_counter() - started) / len(works))
            guessing = [
                reader
                for reader, work in zip(guessing, works, strict=True)
                if work.wanted and reader.take(work) and len(reader.guesses) < counts[reader]
            ]

    def _note(self, seconds: float) -> None:
        known = self.seconds_per_token or seconds
        self.seconds_per_token = known * _TIME_MEMORY + min(seconds, 2 * known) * (1 - _TIME_MEMORY)


class _Reader(Drafter):
    """The draft model's sequence for one request. It reads the request's tokens, and then its own guesses."""

    def __init__(self, request: Request, bench: _Bench) -> None:
        self.bench, self._request = bench, request
        self.guesses: list[int] = []
        self._sequence, _ = bench.prefixes.find(Key.of((), request.tokens[:-1]))
        self._snapshots: list[Sequence] = []
        self._odds, self._is_judged = Odds(), True
        self._has_given_up = False
        self._known = len(self._sequence)  # The request's tokens before the guesses.

    def chances(self) -> Iterator[float]:
        tokens, runner = self._request.tokens, self.bench.runner
        right = 0 if self._is_judged else self._agreed() - self._known
        self._odds.note(right, 0 if self._is_judged else min(right + 1, len(self.guesses)), _MEMORY)
        self._is_judged = True
        room = 0 if self._has_given_up else runner.settings.n_ctx - len(tokens)
        return itertools.repeat(self._odds.chance(_EXPECTED_CHANCE), room)

    def catch_up(self) -> None:
        """Goes back to where its guesses were still right."""
        tokens = self._request.tokens
        self._go_back(min(self._agreed(), len(tokens) - 1))
        self.guesses, self._known, self._is_judged = [], len(tokens), False

    def work(self) -> Work:
        pipeline, size, start = self._request.pipeline, self.bench.runner.output_width, len(self._sequence)
        unread = self._request.tokens[start : self._known] + self.guesses[max(start - self._known, 0) :]
        tokens = np.minimum(unread[:_MOST_UNREAD], size - 1, dtype=np.int32)
        if len(unread) > _MOST_UNREAD:
            return Work(self._sequence, tokens, 0)
        is_alike = pipeline.vocabulary_size == size
        sampling = pipeline.begin_guess(self.guesses) if is_alike else Sampling(self.bench.greedy)
        return Work(self._sequence, tokens, 1, samplings=[sampling])

    def take(self, work: Work) -> bool:
        """Returns whether the work gave a guess."""
        if self.bench.runner.cache.forgets:
            self._snapshots.append(Sequence(self.bench.runner.cache, self._sequence))
        try:
            token = work.samplings[0].token
        except SamplingError:
            token = None
        if token is None or token >= self._request.pipeline.vocabulary_size:
            return False
        self.guesses.append(token)
        return True

    def give_up(self) -> None:
        self._has_given_up = True
        self._go_back(0)

    def close(self) -> None:
        with contextlib.suppress(OutOfMemoryError):  # A prefix only saves time.
            self._go_back(self._agreed())
            self.bench.prefixes.add(Key.of((), self._request.tokens[: len(self._sequence)]), self._sequence)
        self._sequence.clear()

    def _agreed(self) -> int:
        """How many of the request's tokens are those that it has read or guessed."""
        pairs = zip(self.guesses, self._request.tokens[self._known :], strict=False)
        return self._known + sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _go_back(self, length: int) -> None:
        runner, candidates, self._snapshots = self.bench.runner, [self._sequence, *self._snapshots], []
        origin = max(candidates, key=lambda each: runner.reach(each, length))
        self._sequence = Sequence(runner.cache, origin, runner.reach(origin, length))
        for each in candidates:
            each.clear()
