"""A context's sequence, with what it takes to go back to any length."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable

import numpy as np

from pyllm._runtime import Sequence
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.runner import Runner
from pyllm.engine.work import Work
from pyllm.errors import ArgumentError, OutOfMemoryError, UnsupportedError

_SPACING = 256


class History:
    """A sequence, its tokens, and snapshots of it: forks that keep a window or a state that it has moved on from.

    Ctrl-C can strike between any two calls. So entries come first, and those beyond the sequence's end mean nothing.
    """

    def __init__(self, sequence: Sequence, entries: Iterable[int] = ()) -> None:
        self.sequence = sequence
        self._entries = list(entries)
        self._snapshots: list[Sequence] = []

    @property
    def entries(self) -> list[int]:
        """Each token's id, or `~id` if computing it again would give other keys and values."""
        return self._entries[: len(self.sequence)]

    def fork(self, runner: Runner) -> History:
        twin = History(Sequence(runner.cache, self.sequence), self.entries)
        twin._snapshots = [Sequence(runner.cache, snapshot) for snapshot in self._snapshots]
        return twin

    def clear(self) -> None:
        self.keep_snapshots(())
        self.sequence.clear()

    def keep_snapshots(self, lengths: Iterable[int]) -> bool:
        """Returns whether any had to go."""
        wanted, former = set(lengths), self._snapshots
        self._snapshots = [snapshot for snapshot in former if len(snapshot) in wanted]
        for snapshot in former:
            if len(snapshot) not in wanted:
                snapshot.clear()
        return len(self._snapshots) < len(former)

    def spare_snapshots(self, lengths: Iterable[int] = ()) -> bool:
        """`keep_snapshots`, and also keeps those that could not be computed again."""
        repeatable = next((index for index, entry in enumerate(self.entries) if entry < 0), len(self.sequence))
        return self.keep_snapshots([*lengths, *(len(each) for each in self._snapshots if len(each) > repeatable)])

    def prepare(self, work: Work, most_snapshots: int, batch_size: int) -> Work:
        """Notes tokens that are about to be appended, and asks for the snapshots among them that are worth keeping."""
        start, count = len(self.sequence), len(work.tokens)
        self._entries[start:] = [~token for token in work.tokens.tolist()]
        if not most_snapshots:
            return work
        # Callers tend to go back to where a prompt began, and to just before its end, for its logits.
        marks = {start, start + count - 1} if count > 1 else set()
        if most_snapshots > 1:
            marks.update(range(start + -start % _SPACING, start + count, _SPACING))
        if not (marks := marks - {0, *map(len, self._snapshots)}):
            return work
        kept = _thinned([*marks, *map(len, self._snapshots)], most_snapshots)
        if count > batch_size:  # Such a call holds on to a copy of its own meanwhile.
            self.spare_snapshots(kept)
        return work._replace(marks=sorted(marks.intersection(kept)), snapshots=[])

    def record(self, work: Work, most_snapshots: int, *, is_repeatable: bool) -> None:
        """After a prepared work has run."""
        if is_repeatable:
            self._entries[len(self.sequence) - len(work.tokens) :] = work.tokens.tolist()
        if work.snapshots:
            self._add_snapshots(work.snapshots, most_snapshots)

    def rewind(self, length: int, runner: Runner, adapters: AdapterMix) -> None:
        if length > len(self.sequence):
            raise ArgumentError(f"cannot rewind a sequence of {len(self.sequence)} tokens to {length}")
        if self.sequence.can_rewind(length):
            self._drop_snapshots_after(length)
            self.sequence.rewind(length)
            return
        origin = max([self.sequence, *self._snapshots], key=lambda each: runner.reach(each, length))
        start = runner.reach(origin, length)
        tokens = np.array(self._entries[start:length], np.int32)
        if (tokens < 0).any():
            raise UnsupportedError(
                f"rewinding to {length} tokens means computing them again from token {start} on, but token "
                f"{start + (tokens < 0).argmax()} was an embedding, was changed by on_eval, or was moved by a shift"
            )
        fresh = Sequence(runner.cache, origin, start)
        try:
            runner.run([Work(fresh, tokens, 0, adapters=adapters)] if len(tokens) else [])
            self._drop_snapshots_after(length)
            self.sequence.swap(fresh)
        finally:
            fresh.clear()

    def shift(self, start: int, count: int, runner: Runner, most_snapshots: int) -> None:
        """Drops a span that ends before the sequence does."""
        before, length = self._entries, len(self.sequence)
        after = before[:start] + [min(entry, ~entry) for entry in before[start + count : length]]
        self._drop_snapshots_after(start)
        try:
            self._entries = after
            self.sequence.shift(runner.graph, start, count)
        except BaseException:
            if len(self.sequence) == length:
                self._entries = before
            raise
        if most_snapshots:  # Nothing could compute this point again.
            with contextlib.suppress(OutOfMemoryError):  # The shift has happened, and must not be tried again.
                self._add_snapshots([Sequence(runner.cache, self.sequence)], most_snapshots)

    def _add_snapshots(self, snapshots: list[Sequence], most: int) -> None:
        self._snapshots += snapshots
        self.keep_snapshots(_thinned(map(len, self._snapshots), most))

    def _drop_snapshots_after(self, length: int) -> None:
        self.keep_snapshots(len(snapshot) for snapshot in self._snapshots if len(snapshot) <= length)


def _thinned(lengths: Iterable[int], most: int) -> list[int]:
    """At most so many, the last among them. The further back they are, the further apart they may be."""
    kept = sorted(lengths)
    while len(kept) > most:
        gaps = [after - before for before, after in zip(itertools.chain([0], kept), kept[1:], strict=False)]
        del kept[min(range(len(gaps)), key=lambda index: gaps[index] / (kept[-1] - kept[index] + _SPACING))]
    return kept
