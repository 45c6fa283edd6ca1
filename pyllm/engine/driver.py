"""Generation for asyncio: a thread runs the steps, so that no event loop waits for one."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from pyllm.engine.forks import mend_after_forks
from pyllm.engine.job import Job
from pyllm.engine.loop import StepLoop
from pyllm.engine.results import Chunk
from pyllm.errors import OutOfMemoryError

_MOST_UNREAD = 64  # A stream that is further ahead of its reader is not worth a step.


class _Listener(NamedTuple):
    events: asyncio.AbstractEventLoop
    fail: Callable[[BaseException], None]


class Driver:
    """Takes turns for the jobs of coroutines. Its thread lives only while one of their event loops is running."""

    def __init__(self, loop: StepLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._listeners: OrderedDict[Job, _Listener] = OrderedDict()
        self._thread: threading.Thread | None = None
        mend_after_forks(self)

    async def read(self, job: Job) -> AsyncGenerator[Chunk]:
        """The chunks of a job, until it has finished. Leaving early cancels it."""
        events, news = asyncio.get_running_loop(), asyncio.Event()
        failures: list[BaseException] = []

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The event loop is closed.
                events.call_soon_threadsafe(news.set)

        def fail(error: BaseException) -> None:
            failures.append(error)
            wake()

        with job.reading() as take:
            job.on_news = wake
            self._loop.submit(job)
            while True:
                while not job.has_news():
                    if failures:
                        raise failures.pop()
                    self._listen(job, _Listener(events, fail))
                    await news.wait()
                    news.clear()
                if not job.outbox:
                    return
                if chunk := take():
                    yield chunk

    def _listen(self, job: Job, listener: _Listener) -> None:
        with self._lock:
            self._listeners[job] = listener
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._drive, name="pyllm steps", daemon=_is_exiting())
                try:
                    self._thread.start()
                except RuntimeError as error:
                    raise OutOfMemoryError(f"no thread could be started for the steps: {error}") from None

    def _drive(self) -> None:
        try:
            while job := self._next_job():
                self._loop.take_turn(lambda: job is None or job.is_computed)
        except BaseException as error:  # It belongs to no request, as when a GPU fails or the model is closed.
            with self._lock:
                listeners, self._listeners, self._thread = self._listeners, OrderedDict(), None
            for listener in listeners.values():
                listener.fail(error)

    def _next_job(self) -> Job | None:
        """One that needs more steps. Without any, the thread retires."""
        # An event loop in a daemon thread must not keep the process alive through this one, so a daemon takes over.
        may_stay = threading.current_thread().daemon or not _is_exiting()
        with self._lock:
            while self._listeners:
                job, listener = next(iter(self._listeners.items()))
                if may_stay and not job.is_computed and len(job.outbox) < _MOST_UNREAD and listener.events.is_running():
                    return job
                del self._listeners[job]
                if wake := job.on_news:  # So that it asks anew, if it is read again.
                    wake()
            self._thread = None
            return None

    def _after_fork(self) -> None:
        self._lock, self._listeners, self._thread = threading.Lock(), OrderedDict(), None


def _is_exiting() -> bool:
    return not threading.main_thread().is_alive()
