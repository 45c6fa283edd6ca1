"""One call of `generate` or `chat`, between the threads that compute it and the one that reads it."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pyllm.engine.adapter import AdapterMix
from pyllm.engine.results import Chunk, Completion
from pyllm.errors import Error
from pyllm.progress import progress_bar

if TYPE_CHECKING:
    from pyllm.engine.request import Request


class Job:
    """Its `count` requests are made only when their turn comes, so a long queue costs little more than its prompts."""

    def __init__(
        self,
        count: int,
        make: Callable[[Job, int], Request],
        adapters: AdapterMix,
        *,
        streams: bool,
        progress: bool | None,
    ) -> None:
        self.count, self.streams = count, streams
        self.adapters: AdapterMix | None = adapters
        """None once its reader has left, which cancels it. Any thread may do that."""
        self.made = 0
        self.started = time.perf_counter()
        self.outbox: deque[Chunk | None] = deque()
        """A failure leaves None, and is raised at the end."""
        self.on_news: Callable[[], None] | None = None
        self._results: dict[int, Completion | Error] = {}
        self._make = make
        self._first = [make(self, 0)]  # So that bad options raise in the call itself.
        is_watched = count > 1 and not streams and sys.stderr is not None and sys.stderr.isatty()
        self._shows_progress = is_watched if progress is None else progress

    @property
    def is_cancelled(self) -> bool:
        return self.adapters is None

    @property
    def unmade(self) -> int:
        """How many requests it has yet to make."""
        return 0 if self.is_cancelled else self.count - self.made

    @property
    def is_computed(self) -> bool:
        return self.is_cancelled or len(self._results) == self.count

    def has_news(self) -> bool:
        return self.is_computed or bool(self.outbox)

    def make_next(self) -> Request:
        """Only counting it in `made` moves on to the one after."""
        return self._first.pop() if self._first else self._make(self, self.made)

    def post(self, chunk: Chunk) -> None:
        self.outbox.append(chunk)
        if self.on_news:
            self.on_news()

    def end(self, index: int, news: Chunk | Error) -> None:
        """Takes a request's last chunk, or its failure. Only the first such news counts."""
        chunk, result = (None, news) if isinstance(news, Error) else (news, news.completion)
        if result is not None and index not in self._results and not self.is_cancelled:
            # Ctrl-C strikes only at calls, so there is none between these.
            self.outbox += [chunk]
            self._results[index] = result
        if self.on_news:
            self.on_news()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[], Chunk | None]]:
        """Gives a function that takes the next of the outbox. Leaving cancels whatever is unfinished."""
        self.started = time.perf_counter()

        def take() -> Chunk | None:
            if self._shows_progress:
                report(len(self._results), self.count)
            return self.outbox.popleft()

        try:
            with progress_bar("Generating") as report:
                if self._shows_progress:
                    report(0, self.count)
                yield take
        finally:
            self.adapters = self.on_news = None

    def conclude(self) -> list[Completion]:
        """The completions in order, or else the first failure."""
        results = [self._results.pop(index) for index in range(self.count)]
        failed = [index for index, result in enumerate(results) if isinstance(result, Error)]
        if not failed:
            return results  # type: ignore[return-value]
        error = results[failed[0]]
        assert isinstance(error, Error)
        if self.count > 1:
            error.completions = results
            error.add_note(f"{len(failed)} of {self.count} failed, first number {failed[0]}; `completions` has all")
        try:
            raise error
        finally:
            del error, results  # Its traceback would hold it in a cycle, and with it a GPU's memory.
