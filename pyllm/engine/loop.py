"""The step loop that all of a model's requests share."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

from pyllm.engine.activity import Activity
from pyllm.engine.forks import mend_after_forks
from pyllm.engine.job import Job
from pyllm.engine.results import Chunk, Completion
from pyllm.engine.scheduler import Scheduler
from pyllm.errors import StateError

_Result = TypeVar("_Result")


class _Turn(NamedTuple):
    process: int
    thread: int
    gate: AbstractContextManager[bool]
    """A lock that it holds until its step has ended."""


class StepLoop:
    """Lets any number of threads share a scheduler.

    It has no thread of its own. Whichever caller is waiting runs the next step for everyone, so Ctrl-C reaches the
    work, and nothing runs when nobody is listening.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._closing: Scheduler | None = None
        self._lock = threading.RLock()
        self._turn: _Turn | None = None
        self._errands: dict[Callable[[Scheduler], None], None] = {}  # A set, in order.
        mend_after_forks(self)

    @property
    def is_idle(self) -> bool:
        return self._turn is None and (self._scheduler is None or self._scheduler.is_idle)

    def activity(self) -> Activity:
        return scheduler.activity() if (scheduler := self._scheduler) else Activity()

    def stream(self, job: Job) -> Iterator[Chunk]:
        """The chunks of a job, until it has finished. Leaving early cancels it."""
        yield from self._read(job)
        job.conclude()

    def complete(self, job: Job) -> list[Completion]:
        for _ in self._read(job):
            pass
        return job.conclude()

    def between_steps(self, errand: Callable[[Scheduler], _Result]) -> _Result:
        """Has a function run in place of the next step, by whichever caller's turn that is."""
        outcomes: list[_Result | Exception] = []

        def run(scheduler: Scheduler) -> None:
            try:
                outcomes.append(errand(scheduler))
            except Exception as error:
                outcomes.append(error)
            self._errands.pop(run, None)

        try:
            self._errands[run] = None
            while not outcomes:
                self.take_turn(lambda: bool(outcomes))
        finally:
            self._errands.pop(run, None)
        if isinstance(outcome := outcomes[0], Exception):
            raise outcome
        return outcome

    def submit(self, job: Job) -> None:
        if (scheduler := self._scheduler) is None:
            raise StateError("the model is closed")
        scheduler.submit(job)

    def close(self) -> None:
        """Frees the memory, once any running step has ended. Unfinished requests fail."""
        with self._lock:
            self._closing, self._scheduler = self._closing or self._scheduler, None
            if self._turn is None and self._closing:
                self._closing.close()
                self._closing = None

    def take_turn(self, is_done: Callable[[], bool]) -> None:
        """Runs one step, or waits for the end of another thread's.

        Ctrl-C can strike at any call of a Python function. So this uses no `Condition`, which is written in Python, and
        gives up its turn before it calls anything.
        """
        mine = _Turn(os.getpid(), threading.get_ident(), threading.Lock())
        with mine.gate:
            try:
                with self._lock:
                    if is_done():
                        return
                    if (scheduler := self._scheduler) is None and self._turn is None:
                        raise StateError("the model is closed")
                    turn = self._turn = self._turn or mine
                if turn is mine and scheduler:
                    if errands := [*self._errands]:
                        errands[0](scheduler)
                    else:
                        scheduler.step()
                    return
            finally:
                if self._turn is mine:
                    self._turn = None
                    if self._scheduler is None:
                        self.close()
        if turn.process != mine.process:
            raise StateError("the process was forked in the middle of a step, so this generation cannot go on")
        if turn.thread == mine.thread:
            raise StateError("generation cannot start from within one of its own steps")
        with turn.gate:
            pass

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._errands = {}

    def _read(self, job: Job) -> Iterator[Chunk]:
        with job.reading() as take:
            self.submit(job)
            while True:
                while not job.has_news():
                    self.take_turn(job.has_news)
                if not job.outbox:
                    return
                if chunk := take():
                    yield chunk
