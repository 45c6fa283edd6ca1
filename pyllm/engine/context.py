"""Direct control over sequences: append tokens, get logits, fork and rewind."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pyllm._runtime import Sequence
from pyllm.engine import arguments
from pyllm.engine.arguments import TokenIds
from pyllm.engine.observer import Observer
from pyllm.engine.runner import Runner, Watcher, Work
from pyllm.errors import ArgumentError, ContextFullError, StateError


class Context:
    """The memory of any number of sequences, which are numbered by the caller and start empty.

    Get one from `Model.context`. It serves one call at a time, and a call that fails changes nothing.
    """

    def __init__(self, runner: Runner, observer: Observer | None) -> None:
        self._runner: Runner | None = runner
        self._settings = runner.settings
        self._observer = observer
        self._sequences: dict[int, Sequence] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def n_ctx(self) -> int:
        """The most tokens that one sequence can hold."""
        return self._settings.n_ctx

    @property
    def used_bytes(self) -> int:
        """The memory that the sequences' keys and values take. Shared pages count once."""
        with self._use() as runner:
            return runner.cache.used_bytes

    def decode(self, ids: TokenIds, seq: int = 0, logits: str = "last") -> NDArray[np.float32]:
        """Append token ids to a sequence, and return [rows, vocabulary] logits for the "last", "all" or "none"."""
        return self.decode_batch({_number(seq): ids}, logits)[seq]

    def decode_batch(self, batch: Mapping[int, TokenIds], logits: str = "last") -> dict[int, NDArray[np.float32]]:
        """`decode` for several sequences, from {seq: ids} to {seq: logits}. It is faster, and gives the same bits."""
        if not isinstance(batch, Mapping):
            raise ArgumentError(f"the batch must map sequence numbers to token ids, not be a {type(batch).__name__}")
        logits = arguments.choice("logits", logits, ("last", "all", "none"))
        with self._use() as runner:
            works = {_number(seq): self._work(runner, seq, ids, logits) for seq, ids in batch.items()}
            rows = runner.run(list(works.values()), self._watcher(works))
            results, done = {}, 0
            for seq, work in works.items():
                self._sequences[seq] = work.sequence
                results[seq] = rows[done : done + work.wanted]
                done += work.wanted
            return results

    def length(self, seq: int = 0) -> int:
        """The number of tokens in a sequence."""
        with self._use() as runner:
            return len(self._sequence(runner, seq))

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of `source`, in place of what it held. The two share memory as far as they agree."""
        with self._use() as runner:
            copy = Sequence(runner.cache, self._sequence(runner, source))
            self._drop(_number(target))
            self._sequences[target] = copy

    def rewind(self, seq: int = 0, length: int = 0) -> None:
        """Keep only the first `length` tokens of a sequence."""
        with self._use() as runner:
            self._sequence(runner, seq).rewind(arguments.integer("length", length))

    def remove(self, seq: int) -> None:
        """Forget a sequence."""
        with self._use():
            self._drop(_number(seq))

    def close(self) -> None:
        """Free the memory and the threads, once any running call has ended. Closing twice is harmless."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            self._runner = self._observer = None
            self._sequences.clear()
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _use(self) -> Iterator[Runner]:
        if not self._lock.acquire(blocking=False):
            raise StateError(
                "the context is in use by another thread or by its own callback; it serves one call at a time"
            )
        try:
            if self._runner is None or self._is_closed:
                raise StateError("the context is closed")
            yield self._runner
        finally:
            self._lock.release()
            if self._is_closed:
                self.close()

    def _drop(self, seq: int) -> None:
        if seq in self._sequences:
            self._sequences.pop(seq).rewind(0)  # A traceback may still refer to it, and must not keep its pages.

    def _sequence(self, runner: Runner, seq: int) -> Sequence:
        return self._sequences[seq] if _number(seq) in self._sequences else Sequence(runner.cache)

    def _work(self, runner: Runner, seq: int, ids: TokenIds, logits: str) -> Work:
        sequence, tokens = self._sequence(runner, seq), arguments.token_ids(ids, runner.vocabulary_size)
        if len(sequence) + len(tokens) > self.n_ctx:
            raise ContextFullError(
                f"the context is full: sequence {seq} has {len(sequence)} tokens, "
                f"and {len(tokens)} more would exceed n_ctx={self.n_ctx}"
            )
        return Work(sequence, tokens, len(tokens) if logits == "all" else int(logits == "last"))

    def _watcher(self, works: Mapping[int, Work]) -> Watcher | None:
        if (observer := self._observer) is None:
            return None
        numbers = {work.sequence: seq for seq, work in works.items()}
        return lambda batch: observer.watch(batch, [numbers[work.sequence] for work in batch])


def _number(seq: object) -> int:
    return arguments.integer("a sequence number", seq, 0, 2**63 - 1)
