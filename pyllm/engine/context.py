"""Direct control over sequences: append tokens, get logits, fork, rewind, shift, save and restore."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._graph import WHOLE_SEQUENCE
from pyllm._runtime import Sequence
from pyllm.arguments import TokensOrEmbeddings
from pyllm.engine import states
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.forks import mend_after_forks
from pyllm.engine.history import History
from pyllm.engine.identity import Identity, identify
from pyllm.engine.network import Network
from pyllm.engine.observer import Observer
from pyllm.engine.runner import Runner
from pyllm.engine.work import Input, Work, parse_input
from pyllm.errors import ArgumentError, ContextFullError, OutOfMemoryError, StateError, UnsupportedError
from pyllm.formats.files import StrPath
from pyllm.samplers import Candidates, SamplerChain
from pyllm.samplers.pipeline import Outcome
from pyllm.text import Tokenizer

_Result = TypeVar("_Result")

# A window takes far more memory than a recurrent state.
_WINDOW_SNAPSHOTS, _STATE_SNAPSHOTS = 1, 8


class Context:
    """The memory of any number of sequences, which are numbered by the caller and start empty.

    Get one from `Model.context`. It serves one call at a time, and a call that fails changes nothing.
    """

    def __init__(
        self,
        network: Network,
        runner: Runner,
        tokenizer: Tokenizer | None,
        observer: Observer | None,
        adapters: AdapterMix,
    ) -> None:
        self._tokenizer = tokenizer
        self._runner: Runner | None = runner
        self._settings = runner.settings
        self._sizes = network.config.vocabulary_size, network.input_width
        self._has_logits = network.has_logits
        self._observer = observer
        self._adapters = adapters
        self._histories: dict[int, History] = {}
        self._identify: Callable[[], Identity] = functools.cache(
            functools.partial(identify, network, runner.settings, adapters, exact=runner.is_exact)
        )
        self._most_snapshots = 0
        # A call that runs out of room with snapshots is repeated without, and a callback would see that.
        if runner.cache.forgets and runner.block == 1 and observer is None:
            usual = _WINDOW_SNAPSHOTS if runner.cache.has_windows else _STATE_SNAPSHOTS
            self._most_snapshots = usual if runner.settings.snapshots is None else runner.settings.snapshots
        self._lock = threading.RLock()
        self._user: object = None
        self._is_closed = self._is_torn = False
        mend_after_forks(self)

    @property
    def n_ctx(self) -> int:
        """The most tokens that one sequence can hold."""
        return self._settings.n_ctx

    @property
    def used_bytes(self) -> int:
        """The memory that the sequences' keys, values, states and snapshots take. What they share counts once."""
        with self._use() as runner:
            return runner.cache.used_bytes + (runner.encoder.cache.used_bytes if runner.encoder else 0)

    def encode(self, ids: TokensOrEmbeddings, seq: int = 0) -> None:
        """For a model with an encoder: read an input, and start `seq` afresh as the decoder's sequence for it."""
        with self._use() as runner:
            if runner.encoder is None:
                raise UnsupportedError("the model has no encoder to feed a decoder")
            tokens, extras = self._checked(_number(seq), 0, ids)
            work = Work(Sequence(runner.encoder.cache), tokens, 0, extras, self._adapters)
            self._replace(seq, History(runner.after_encoding(work, seq)))

    def decode(self, ids: TokensOrEmbeddings, seq: int = 0, logits: str = "last") -> NDArray[np.float32]:
        """Append token ids to a sequence, and return [rows, vocabulary] logits for the "last", "all" or "none".

        A float array of [tokens, width] is taken as embeddings, in place of token ids.
        """
        return self.decode_batch({_number(seq): ids}, logits)[seq]

    def decode_batch(
        self, batch: Mapping[int, TokensOrEmbeddings], logits: str = "last"
    ) -> dict[int, NDArray[np.float32]]:
        """`decode` for several sequences, from {seq: ids} to {seq: logits}. It is faster, and gives the same bits."""
        self._check_batch(batch)
        return self._append(batch, arguments.choice("logits", logits, ("last", "all", "none")))

    def sample(self, ids: TokensOrEmbeddings, chain: SamplerChain, seq: int = 0) -> int | Candidates:
        """Append token ids to a sequence, and run a chain on the last logits, as the tail of the same step.

        It returns what `chain.sample(ctx.decode(ids))` would: the token, or the candidates if no sampler chooses.
        """
        return self.sample_batch({_number(seq): ids}, {seq: chain})[seq]

    def sample_batch(
        self, batch: Mapping[int, TokensOrEmbeddings], chains: Mapping[int, SamplerChain]
    ) -> dict[int, int | Candidates]:
        """`sample` for several sequences, each with a chain of its own."""
        self._check_batch(batch)
        for seq in batch:
            if not isinstance(chains, Mapping) or not isinstance(chains.get(seq), SamplerChain):
                raise ArgumentError(f"sequence {seq} needs a SamplerChain")
        if len({id(chains[seq]) for seq in batch}) < len(batch):
            raise ArgumentError("a chain serves one sequence, so give the others clones of it")
        outcomes: dict[int, Outcome] = {}
        with self._use() as runner:
            works = self._works(runner, batch, "last")
            pipelines = {seq: chains[seq]._bind(self._sizes[0], self._tokenizer) for seq in works}
            works = {seq: work._replace(samplings=[pipelines[seq].begin()]) for seq, work in works.items()}

            def finish() -> None:
                outcomes.update({seq: pipelines[seq].finish(work.samplings[0]) for seq, work in works.items()})

            self._run(works, functools.partial(runner.sample, then=finish))
        return {seq: pipelines[seq].conclude(outcome) for seq, outcome in outcomes.items()}

    def length(self, seq: int = 0) -> int:
        """The number of tokens in a sequence."""
        with self._use() as runner:
            return len(self._history(runner, seq).sequence)

    def tokens(self, seq: int = 0) -> list[int]:
        """The ids in a sequence. An embedding counts as token 0."""
        with self._use() as runner:
            return [max(entry, ~entry) for entry in self._history(runner, seq).entries]

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of `source`, in place of what it held. The two share memory as far as they agree."""
        with self._use() as runner:
            history = self._history(runner, source)
            if _number(target) != source:
                self._replace(target, history.fork(runner))

    def rewind(self, seq: int = 0, length: int = 0) -> None:
        """Keep only the first `length` tokens of a sequence.

        If a sliding window or a recurrent state has moved on from them, they are computed again from a snapshot.
        """
        with self._use() as runner:
            history, length = self._history(runner, seq), arguments.integer("length", length)
            self._with_room(lambda: history.rewind(length, runner, self._adapters))

    def shift(self, seq: int = 0, start: int = 0, count: int = 0) -> None:
        """Drop `count` tokens from `start` on, and move the later ones up without computing them again."""
        with self._use() as runner:
            history = self._history(runner, seq)
            runner.graph.check_shift()
            start = arguments.integer("start", start, 0, len(history.sequence))
            count = arguments.integer("count", count, 0, len(history.sequence) - start)
            if start + count == len(history.sequence):
                self._with_room(lambda: history.rewind(start, runner, self._adapters))
            elif count:
                self._with_room(lambda: history.shift(start, count, runner, self._most_snapshots))

    def remove(self, seq: int) -> None:
        """Forget a sequence."""
        with self._use():
            if history := self._histories.pop(_number(seq), None):
                history.clear()

    @overload
    def save(self, path: StrPath, seq: int = 0) -> None: ...
    @overload
    def save(self, path: None = None, seq: int = 0) -> bytes: ...
    def save(self, path: StrPath | None = None, seq: int = 0) -> bytes | None:
        """Write a sequence to a file, which is replaced only once that has worked. Without a path, return it."""
        with self._use() as runner:
            return states.save(self._history(runner, seq), runner, self._identify(), path)

    def restore(self, path: states.Saved, seq: int = 0) -> None:
        """Make `seq` the sequence that was saved to a file or to bytes, in place of what it held."""
        with self._use() as runner:
            restore = functools.partial(states.restore, path, runner, self._identify(), self._sizes[0])
            self._replace(_number(seq), self._with_room(restore))

    def close(self) -> None:
        """Free the memory and the threads, once any running call has ended. Closing twice is harmless."""
        self._is_closed = True
        with self._lock:
            if self._user is None:
                self._runner = self._observer = None
                self._adapters = ()
                self._identify = dict  # It holds the weights.
                self._histories.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _use(self) -> Iterator[Runner]:
        me = object()
        if self._is_torn:
            raise StateError("the process was forked in the middle of a call to this context, so it cannot go on")
        try:
            with self._lock:
                self._user = self._user or me
            if self._user is not me:
                raise StateError(
                    "the context is in use by another thread or by its own callback; it serves one call at a time"
                )
            if self._runner is None or self._is_closed:
                raise StateError("the context is closed")
            yield self._runner
        finally:
            if self._user is me:  # Before any call, at which Ctrl-C could strike.
                self._user = None
            if self._is_closed:
                self.close()

    def _after_fork(self) -> None:
        self._lock, self._is_torn = threading.RLock(), self._user is not None

    def _history(self, runner: Runner, seq: int) -> History:
        return self._histories.get(_number(seq)) or History(Sequence(runner.cache))

    def _replace(self, seq: int, history: History) -> None:
        former, self._histories[seq] = self._histories.get(seq), history
        if former:
            former.clear()

    def _drop_snapshots(self) -> bool:
        """Returns whether there were any."""
        return sum(history.spare_snapshots() for history in self._histories.values()) > 0

    def _with_room(self, action: Callable[[], _Result]) -> _Result:
        """Snapshots that only save time give way."""
        try:
            return action()
        except (ContextFullError, OutOfMemoryError):
            if not self._drop_snapshots():
                raise
        return action()

    def _check_batch(self, batch: object) -> None:
        if not isinstance(batch, Mapping):
            raise ArgumentError(f"the batch must map sequence numbers to token ids, not be a {type(batch).__name__}")
        if not self._has_logits:
            raise UnsupportedError("the model gives no logits; call embed, or trace to see its tensors")

    def _append(self, batch: Mapping[int, TokensOrEmbeddings], wanted: str) -> dict[int, NDArray[np.float32]]:
        with self._use() as runner:
            rows = self._run(works := self._works(runner, batch, wanted), runner.run)
        results, done = {}, 0
        for seq, work in works.items():
            results[seq] = rows[done : done + work.wanted]
            done += work.wanted
        return results

    def _run(
        self, works: Mapping[int, Work], run: Callable[[list[Work], dict[Sequence, int] | None], _Result]
    ) -> _Result:
        observer, most = self._observer, self._most_snapshots
        replacements = observer and observer.replacements
        histories = {seq: self._histories.get(seq) or History(work.sequence) for seq, work in works.items()}
        prepared = [histories[seq].prepare(work, most, self._settings.batch_size) for seq, work in works.items()]
        try:
            result = run(prepared, {work.sequence: seq for seq, work in works.items()} if observer else None)
        except (ContextFullError, OutOfMemoryError):
            if not self._drop_snapshots() and not any(work.marks for work in prepared):
                raise
            result = run(list(works.values()), None)
        self._histories |= histories
        is_unchanged = replacements == (observer and observer.replacements)
        for history, work in zip(histories.values(), prepared, strict=True):
            history.record(work, most, is_repeatable=is_unchanged and not work.extras)
        return result

    def _works(self, runner: Runner, batch: Mapping[int, TokensOrEmbeddings], wanted: str) -> dict[int, Work]:
        return {_number(seq): self._work(runner, seq, ids, wanted) for seq, ids in batch.items()}

    def _work(self, runner: Runner, seq: int, ids: TokensOrEmbeddings, wanted: str) -> Work:
        sequence = self._history(runner, seq).sequence
        if runner.encoder and sequence.attached() is None:
            raise StateError(f"the decoder needs an input to attend to: call encode for sequence {seq} first")
        if len(sequence) % runner.block:
            scope = "its sequence" if runner.block == WHOLE_SEQUENCE else f"its block of {runner.block}"
            raise StateError(
                f"each token of this model sees all of {scope}, so the {len(sequence)} tokens of sequence {seq} "
                "cannot be continued; rewind first"
            )
        tokens, extras = self._checked(seq, len(sequence), ids)
        return Work(sequence, tokens, len(tokens) if wanted == "all" else int(wanted == "last"), extras, self._adapters)

    def _checked(self, seq: int, length: int, ids: object) -> Input:
        parsed = parse_input(ids, *self._sizes)
        if length + len(parsed.tokens) > self.n_ctx:
            raise ContextFullError(
                f"the context is full: sequence {seq} has {length} tokens, "
                f"and {len(parsed.tokens)} more would exceed n_ctx={self.n_ctx}"
            )
        return parsed


def _number(seq: object) -> int:
    return arguments.integer("a sequence number", seq, 0, 2**63 - 1)
