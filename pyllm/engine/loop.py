"""The step loop that all of a model's requests share."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from pyllm._runtime import Sequence
from pyllm.engine.request import Request
from pyllm.engine.results import Chunk
from pyllm.engine.runner import Runner
from pyllm.engine.transcript import Outbox
from pyllm.engine.work import Work
from pyllm.errors import CancelledError, ContextFullError, Error, OutOfMemoryError, StateError

_MOST_RUNNING = 32
# Some devices idle at the start and the end of a turn. With this many batches, that is less than a ninth of it.
_BATCHES_FOR_EACH_DEVICE = 8


class _Turn(NamedTuple):
    thread: int
    gate: AbstractContextManager[bool]
    """A lock that it holds until its step has ended."""


class StepLoop:
    """Batches the tokens of all running requests into each step.

    It has no thread of its own. Whichever caller is waiting runs the next step for everyone, so Ctrl-C reaches the
    work, and nothing runs when nobody is listening.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner: Runner | None = runner
        self._lock = threading.RLock()
        self._turn: _Turn | None = None
        self._waiting: deque[Request] = deque()
        # The rest belongs to the thread whose turn it is.
        self._running: dict[Request, Sequence] = {}
        self._capacity = _MOST_RUNNING
        self._latest: tuple[list[int], Sequence] | None = None  # The next turn of a chat starts with these tokens.
        self._latest_scales: Mapping[int, float] = {}

    def stream(self, requests: list[Request], outbox: Outbox) -> Iterator[Chunk]:
        """The chunks of some requests, until all have finished. Leaving early cancels them."""
        try:
            for request in requests:
                request.start()
            self._waiting.extend(requests)
            unfinished = len(requests)
            while unfinished:
                while not outbox:
                    self._take_turn(outbox)
                if isinstance(news := outbox.popleft(), Error):
                    raise news
                unfinished -= news.finish_reason is not None
                yield news
        finally:
            for request in requests:
                request.is_over = True
            self._release_adapters()

    def close(self) -> None:
        """Frees the memory, once any running step has ended. Unfinished requests fail."""
        with self._lock:
            self._runner = None
            if self._turn is None:
                self._running, self._latest = {}, None
                self._waiting.clear()

    def _release_adapters(self) -> None:
        """Ended requests stay until the next step, and there may be none."""
        with self._lock:
            if self._turn is None:
                for request in (*self._running, *self._waiting.copy()):
                    if request.is_over:
                        request.adapters = ()

    def _take_turn(self, outbox: Outbox) -> None:
        """Runs one step, or waits for the end of another thread's.

        Ctrl-C can strike at any call of a Python function. So this uses no `Condition`, which is written in Python, and
        gives up its turn before it calls anything.
        """
        mine = _Turn(threading.get_ident(), threading.Lock())
        with mine.gate:
            try:
                with self._lock:
                    if outbox:
                        return
                    if (runner := self._runner) is None and self._turn is None:
                        raise StateError("the model is closed")
                    turn = self._turn = self._turn or mine
                if turn is mine and runner:
                    self._step(runner)
                    return
            finally:
                if self._turn is mine:
                    self._turn = None
                    if self._runner is None:
                        self.close()
        if turn.thread == mine.thread:
            raise StateError("generation cannot start from within one of its own steps")
        with turn.gate:
            pass

    def _step(self, runner: Runner) -> None:
        self._retire()
        self._admit(runner)
        works = self._fill_batch(self._room(runner))
        try:
            runner.sample(list(works.values()))
        except (ContextFullError, OutOfMemoryError) as error:
            self._make_room(error)
            if isinstance(error, OutOfMemoryError):
                runner.cache.trim()
            return
        for request, work in works.items():
            if work.wanted:
                try:
                    request.advance(work)
                except Error as error:
                    request.fail(error)
                except BaseException:  # Such as Ctrl-C. The request may be another caller's, and is now half updated.
                    request.fail(CancelledError("the generation was interrupted"))
                    raise

    def _retire(self) -> None:
        for request in [request for request in self._running if request.is_over]:
            self._drop_latest()
            sequence = self._running.pop(request)
            if request.is_shareable:
                self._latest, self._latest_scales = (request.tokens, sequence), request.scales
            else:
                sequence.clear()
            self._capacity = min(self._capacity + 1, _MOST_RUNNING)

    def _drop_latest(self) -> None:
        if self._latest:
            self._latest[1].clear()
        self._latest = None

    def _admit(self, runner: Runner) -> None:
        while self._waiting and len(self._running) < self._capacity:
            request = self._waiting[0]
            if not request.is_over:
                try:
                    self._running[request] = self._first_sequence(runner, request)
                except (ContextFullError, OutOfMemoryError) as error:
                    if self._running:
                        return
                    request.fail(error)
            self._waiting.popleft()

    def _first_sequence(self, runner: Runner, request: Request) -> Sequence:
        if request.source and runner.encoder:
            source, sequence = request.source, Sequence(runner.encoder.cache)
            return runner.after_encoding(Work(sequence, source.tokens, 0, source.extras, request.adapters))
        tokens, sequence = self._latest or ([], Sequence(runner.cache))
        self._latest = None
        is_alike = request.is_shareable and request.scales == self._latest_scales
        limit = min(len(sequence), request.first_wanted) if is_alike else 0
        _rewind_at_least(sequence, next((i for i in range(limit) if tokens[i] != request.tokens[i]), limit))
        if request.generated == 0:
            request.cached_tokens = len(sequence)
        return sequence

    def _room(self, runner: Runner) -> int:
        """The tokens in a turn. Its batches overlap across devices, so it has several unless a stream waits."""
        size = runner.settings.batch_size
        if runner.device_count == 1:
            return size
        fewest = min((len(request.tokens) - len(sequence) for request, sequence in self._running.items()), default=0)
        return min(max(fewest, size), size * _BATCHES_FOR_EACH_DEVICE * runner.device_count)

    def _fill_batch(self, room: int) -> dict[Request, Work]:
        """Those with the fewest tokens left to read go first, so that a long prompt never stalls a stream."""
        works: dict[Request, Work] = {}
        for request, sequence in sorted(self._running.items(), key=lambda item: len(item[0].tokens) - len(item[1])):
            if len(sequence) > request.first_wanted:  # An interrupt came between the logits and the choice.
                _rewind_at_least(sequence, request.first_wanted)
            if room > 0:
                works[request] = request.work(sequence, room)
                room -= len(works[request].tokens)
        return works

    def _make_room(self, error: ContextFullError | OutOfMemoryError) -> None:
        """The newest request waits, and is recomputed later. Only one that does not fit alone has to end."""
        if self._latest:
            self._drop_latest()
            return
        newest = next(reversed(self._running))
        if len(self._running) > 1:
            self._waiting.appendleft(newest)
            self._running.pop(newest).clear()
            self._capacity = len(self._running)
        elif isinstance(error, OutOfMemoryError):
            self._running.pop(newest).clear()
            newest.fail(error)
        elif newest.generated:
            newest.finish("length")
        else:
            newest.fail(error)


def _rewind_at_least(sequence: Sequence, length: int) -> None:
    """The next steps compute again whatever more had to go."""
    sequence.rewind(length if sequence.can_rewind(length) else 0)
