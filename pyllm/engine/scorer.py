"""`Model.score`."""

import math
import threading
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._runtime import Samplers, Sampling, Sequence
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.forks import mend_after_forks
from pyllm.engine.network import Network
from pyllm.engine.runner import Runner
from pyllm.engine.work import Work, parse_input
from pyllm.errors import ArgumentError, ContextFullError, OutOfMemoryError, StateError, UnsupportedError
from pyllm.nn import EncoderDecoder

_MOST_FORKS = 32


class Scorer:
    """Reads a prompt once, and each candidate in a fork of it. The first call creates its runner."""

    def __init__(self, network: Network, n_ctx: int, make_runner: Callable[[], Runner]) -> None:
        architecture = network.architecture
        self._decoder_start = architecture.start_token if isinstance(architecture, EncoderDecoder) else None
        self._unmasks = architecture.unmasks
        self._sizes = network.config.vocabulary_size, network.input_width
        self._n_ctx = n_ctx
        self._make_runner: Callable[[], Runner] | None = make_runner
        self._runner: Runner | None = None
        self._lock = threading.Lock()
        mend_after_forks(self)

    def score(self, prompt: object, candidates: Items[object], adapters: AdapterMix) -> NDArray[np.float64]:
        if self._unmasks:
            raise UnsupportedError("the model does not predict one token after another, so it cannot score them")
        tokens, extras = parse_input(prompt, *self._sizes)
        targets = [self._checked(index, ids, len(tokens)) for index, ids in enumerate(candidates)]
        if not targets:
            return np.zeros(0)
        with self._lock:
            if (make_runner := self._make_runner) is None:
                raise StateError("the model is closed")
            runner = self._runner = self._runner or make_runner()
            given = Work(Sequence((runner.encoder or runner).cache), tokens, 0, extras, adapters)
            try:
                return np.fromiter(self._scores(runner, given, targets), np.float64)
            finally:
                given.sequence.clear()
                if self._make_runner is None:
                    self._runner = None

    def close(self) -> None:
        self._make_runner = self._runner = None

    def _after_fork(self) -> None:
        if self._lock.locked():
            self._lock, self._runner = threading.Lock(), None

    def _checked(self, index: int, ids: object, prompt_length: int) -> NDArray[np.int32]:
        if isinstance(ids, Items | np.ndarray) and len(ids) == 0:
            raise ArgumentError(f"candidate {index} is empty")
        tokens = arguments.token_ids(ids, self._sizes[0])
        length = prompt_length + len(tokens) if self._decoder_start is None else max(prompt_length, len(tokens))
        if length > self._n_ctx:
            raise ContextFullError(f"the prompt and candidate {index} need {length} tokens, but n_ctx={self._n_ctx}")
        return tokens

    def _scores(self, runner: Runner, prompt: Work, targets: list[NDArray[np.int32]]) -> Iterator[float]:
        # The last token's logits score a candidate's first, so each fork reads that token itself.
        if self._decoder_start is None:
            shared, last = prompt.split(len(prompt.tokens) - 1)
            runner.sample([shared] if len(shared.tokens) else [])
        else:
            last = Work(
                runner.after_encoding(prompt), np.array([self._decoder_start], np.int32), 0, {}, prompt.adapters
            )
        done, forks = 0, _MOST_FORKS
        while done < len(targets):
            works = [self._branch(runner, last, tokens) for tokens in targets[done : done + forks]]
            try:
                runner.sample(works)
            except (ContextFullError, OutOfMemoryError):
                if len(works) == 1:
                    raise
                forks = len(works) // 2
                continue
            finally:
                for work in works:
                    work.sequence.clear()
            for work in works:
                yield math.fsum(map(Sampling.score, work.samplings, targets[done].tolist()))
                done += 1

    def _branch(self, runner: Runner, last: Work, targets: NDArray[np.int32]) -> Work:
        nothing = Samplers(self._sizes[0], [])
        return Work(
            Sequence(runner.cache, last.sequence),
            np.concatenate([last.tokens, targets[:-1]]),
            len(targets),
            {name: np.pad(values, [(0, len(targets) - 1), (0, 0)]) for name, values in last.extras.items()},
            last.adapters,
            [Sampling(nothing, top=0, target=target) for target in targets.tolist()],
        )
