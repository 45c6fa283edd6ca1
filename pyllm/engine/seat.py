"""A running request's hold on the cache."""

from __future__ import annotations

from pyllm._runtime import Sequence
from pyllm.engine.drafts import Drafter
from pyllm.engine.request import Request
from pyllm.engine.runner import Runner
from pyllm.engine.work import Work

_PROMPT_SNAPSHOTS = 8
_LEAST_SPACING = 16


class Seat:
    """A request, its sequence, and the snapshots that are wanted of that."""

    def __init__(self, request: Request, runner: Runner) -> None:
        self.request, self._runner = request, runner
        request.dropped = 0
        self.sequence = Sequence(runner.cache)
        """Before it has begun: what a leader has left for it."""
        self.key = request.key(len(request.tokens) - 1)
        """What it has to read before its next choice, as of its admission."""
        self.has_begun = False
        self.leader: Seat | None = None
        """Before it has begun: one that is about to read its first `awaited` tokens."""
        self.awaited = 0
        self.marks: set[int] = set()
        self.drafter: Drafter | None = None

    @property
    def position(self) -> int:
        return len(self.sequence) + self.request.dropped

    @property
    def is_decoding(self) -> bool:
        return self.request.generated > 0 and self.position >= self.request.first_wanted

    def begin(self, sequence: Sequence) -> None:
        """Takes over a sequence that has read some of its first tokens."""
        request = self.request
        request.settled = len(sequence)
        if request.generated == 0:
            request.cached_tokens = len(sequence)
        self.sequence.swap(sequence)
        self.leader, self.has_begun = None, True

    def want_snapshots(self, divergence: int) -> None:
        """Later prompts may leave this one anywhere, but mostly at its end, or where it left an earlier one."""
        last = len(self.request.prompt.tokens) - 1
        spacing = max(1 << (last // _PROMPT_SNAPSHOTS).bit_length(), _LEAST_SPACING)
        early = [1 << power for power in range(_LEAST_SPACING.bit_length(), spacing.bit_length())]  # A system prompt.
        marks = (*early, *range(0, last, spacing), divergence, last)
        self.marks |= {mark for mark in marks if last >= mark > len(self.sequence)}

    def settle(self) -> None:
        """Takes back what the latest step read on trial."""
        length = self.request.usable - self.request.dropped
        if self.has_begun and len(self.sequence) > length:
            if self.sequence.can_rewind(length):
                self.sequence.rewind(length)
            else:
                self._restart()

    def work(self, room: int, *, with_marks: bool) -> Work | None:
        """None if the request has just been cancelled."""
        request, n_ctx = self.request, self._runner.settings.n_ctx
        if (adapters := request.job.adapters) is None:
            return None
        if request.settings.shifts and len(self.sequence) == n_ctx:
            self._shift(n_ctx)
        work = request.work(self.sequence, min(room, n_ctx - len(self.sequence)))
        if self.marks:
            self.marks = {mark for mark in self.marks if mark >= self.position and not request.dropped}
        if self.marks and with_marks:
            return work._replace(adapters=adapters, marks=sorted(self.marks), snapshots=[])
        return work._replace(adapters=adapters) if adapters else work

    def leave(self) -> None:
        self.sequence.clear()
        if self.drafter:
            self.drafter.close()

    def _shift(self, n_ctx: int) -> None:
        """It depends on nothing but the lengths, so a request that starts again shifts at the same places."""
        request = self.request
        keep = request.settings.shift_keep
        keep = min(len(request.prompt.tokens), n_ctx // 2) if keep is None else keep
        count = max((n_ctx - keep) // 2, 1)
        try:
            self.sequence.shift(self._runner.graph, keep, count)
            request.dropped += count
        except BaseException:
            if len(self.sequence) != n_ctx:
                self._restart()
            raise

    def _restart(self) -> None:
        self.sequence.rewind(0)
        self.request.settled = self.request.dropped = 0
