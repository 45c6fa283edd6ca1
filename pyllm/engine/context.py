"""Direct control over sequences: append tokens, get logits, fork and rewind."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._graph import WHOLE_SEQUENCE
from pyllm._runtime import Sequence
from pyllm.arguments import TokensOrEmbeddings
from pyllm.engine.adapter import Mix
from pyllm.engine.network import Network
from pyllm.engine.observer import Observer
from pyllm.engine.runner import Runner
from pyllm.engine.work import Work, parse_input
from pyllm.errors import ArgumentError, ContextFullError, StateError, UnsupportedError
from pyllm.samplers import Candidates, SamplerChain
from pyllm.samplers.pipeline import Outcome
from pyllm.text import Tokenizer


class Context:
    """The memory of any number of sequences, which are numbered by the caller and start empty.

    Get one from `Model.context`. It serves one call at a time, and a call that fails changes nothing.
    """

    def __init__(
        self, network: Network, runner: Runner, tokenizer: Tokenizer | None, observer: Observer | None, adapters: Mix
    ) -> None:
        self._tokenizer = tokenizer
        self._runner: Runner | None = runner
        self._settings = runner.settings
        self._sizes = network.config.vocabulary_size, network.input_width
        self._has_logits = network.has_logits
        self._observer = observer
        self._adapters = adapters
        self._sequences: dict[int, Sequence] = {}
        # Each sequence's tokens, up to the first that was an embedding or that a callback changed.
        self._repeatable: dict[int, list[int]] = {}
        self._encoded: set[int] = set()
        self._lock = threading.RLock()
        self._user: object = None
        self._is_closed = False

    @property
    def n_ctx(self) -> int:
        """The most tokens that one sequence can hold."""
        return self._settings.n_ctx

    @property
    def used_bytes(self) -> int:
        """The memory that the sequences' keys, values and states take. What they share counts once."""
        with self._use() as runner:
            return runner.cache.used_bytes + (runner.encoder.cache.used_bytes if runner.encoder else 0)

    def encode(self, ids: TokensOrEmbeddings, seq: int = 0) -> None:
        """For a model with an encoder: read an input, and start `seq` afresh as the decoder's sequence for it."""
        with self._use() as runner:
            if runner.encoder is None:
                raise UnsupportedError("the model has no encoder to feed a decoder")
            tokens, extras = self._checked(_number(seq), 0, ids)
            sequence = runner.after_encoding(
                Work(Sequence(runner.encoder.cache), tokens, 0, extras, self._adapters), seq
            )
            self._drop(seq)
            self._sequences[seq] = sequence
            self._encoded.add(seq)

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
        with self._appending(batch, "last") as (runner, works, numbers):
            pipelines = {seq: chains[seq]._bind(self._sizes[0], self._tokenizer) for seq in works}
            begun = {seq: pipeline.begin() for seq, pipeline in pipelines.items()}
            runner.sample(
                [work._replace(samplings=[begun[seq]]) for seq, work in works.items()],
                numbers,
                then=lambda: outcomes.update({seq: pipelines[seq].finish(begun[seq]) for seq in works}),
            )
        return {seq: pipelines[seq].conclude(outcome) for seq, outcome in outcomes.items()}

    def length(self, seq: int = 0) -> int:
        """The number of tokens in a sequence."""
        with self._use() as runner:
            return len(self._sequence(runner, seq))

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of `source`, in place of what it held. The two share memory as far as they agree."""
        with self._use() as runner:
            copy = Sequence(runner.cache, self._sequence(runner, source))
            if _number(target) == source:
                return
            self._drop(target)
            self._sequences[target] = copy
            self._repeatable[target] = list(self._repeatable.get(source, []))
            if source in self._encoded:
                self._encoded.add(target)

    def rewind(self, seq: int = 0, length: int = 0) -> None:
        """Keep only the first `length` tokens of a sequence.

        They are computed again if a sliding window or a recurrent state has moved on from them.
        """
        with self._use() as runner:
            sequence, tokens = self._sequence(runner, seq), self._repeatable.get(seq, [])
            length = arguments.integer("length", length)
            if length >= len(sequence) or sequence.can_rewind(length):
                sequence.rewind(length)
            elif length > len(tokens):
                raise UnsupportedError(
                    f"rewinding sequence {seq} to {length} tokens means computing them again, "
                    f"but from token {len(tokens)} on they were embeddings, or changed by on_eval"
                )
            else:
                fresh = Sequence(runner.cache, sequence)
                fresh.rewind(0)
                runner.run([Work(fresh, np.array(tokens[:length], np.int32), 0, adapters=self._adapters)])
                sequence.swap(fresh)
            del tokens[length:]

    def remove(self, seq: int) -> None:
        """Forget a sequence."""
        with self._use():
            self._drop(_number(seq))

    def close(self) -> None:
        """Free the memory and the threads, once any running call has ended. Closing twice is harmless."""
        self._is_closed = True
        with self._lock:
            if self._user is None:
                self._runner = self._observer = None
                self._adapters = ()
                self._sequences.clear()
                self._repeatable.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _use(self) -> Iterator[Runner]:
        me = object()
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

    def _drop(self, seq: int) -> None:
        if seq in self._sequences:
            self._sequences.pop(seq).clear()
        self._repeatable.pop(seq, None)
        self._encoded.discard(seq)

    def _sequence(self, runner: Runner, seq: int) -> Sequence:
        return self._sequences[seq] if _number(seq) in self._sequences else Sequence(runner.cache)

    def _check_batch(self, batch: object) -> None:
        if not isinstance(batch, Mapping):
            raise ArgumentError(f"the batch must map sequence numbers to token ids, not be a {type(batch).__name__}")
        if not self._has_logits:
            raise UnsupportedError("the model gives no logits; call embed, or trace to see its tensors")

    def _append(self, batch: Mapping[int, TokensOrEmbeddings], wanted: str) -> dict[int, NDArray[np.float32]]:
        with self._appending(batch, wanted) as (runner, works, numbers):
            rows = runner.run(list(works.values()), numbers)
        results, done = {}, 0
        for seq, work in works.items():
            results[seq] = rows[done : done + work.wanted]
            done += work.wanted
        return results

    @contextlib.contextmanager
    def _appending(
        self, batch: Mapping[int, TokensOrEmbeddings], wanted: str
    ) -> Iterator[tuple[Runner, dict[int, Work], dict[Sequence, int] | None]]:
        """Gives the works to run, with their numbers if anyone watches, and afterwards records them."""
        with self._use() as runner:
            works = {_number(seq): self._work(runner, seq, ids, wanted) for seq, ids in batch.items()}
            observer = self._observer
            replacements = observer and observer.replacements
            yield runner, works, {work.sequence: seq for seq, work in works.items()} if observer else None
            is_unchanged = replacements == (observer and observer.replacements)
            for seq, work in works.items():
                self._sequences[seq] = work.sequence
                tokens = self._repeatable.setdefault(seq, [])
                if is_unchanged and not work.extras and len(tokens) + len(work.tokens) == len(work.sequence):
                    tokens += work.tokens.tolist()

    def _work(self, runner: Runner, seq: int, ids: TokensOrEmbeddings, wanted: str) -> Work:
        sequence = self._sequence(runner, seq)
        if runner.encoder and seq not in self._encoded:
            raise StateError(f"the decoder needs an input to attend to: call encode for sequence {seq} first")
        if len(sequence) % runner.block:
            scope = "its sequence" if runner.block == WHOLE_SEQUENCE else f"its block of {runner.block}"
            raise StateError(
                f"each token of this model sees all of {scope}, so the {len(sequence)} tokens of sequence {seq} "
                "cannot be continued; rewind first"
            )
        tokens, extras = self._checked(seq, len(sequence), ids)
        return Work(sequence, tokens, len(tokens) if wanted == "all" else int(wanted == "last"), extras, self._adapters)

    def _checked(self, seq: int, length: int, ids: object) -> tuple[NDArray[np.int32], dict[str, NDArray[Any]]]:
        tokens, extras = parse_input(ids, *self._sizes)
        if length + len(tokens) > self.n_ctx:
            raise ContextFullError(
                f"the context is full: sequence {seq} has {length} tokens, "
                f"and {len(tokens)} more would exceed n_ctx={self.n_ctx}"
            )
        return tokens, extras


def _number(seq: object) -> int:
    return arguments.integer("a sequence number", seq, 0, 2**63 - 1)
