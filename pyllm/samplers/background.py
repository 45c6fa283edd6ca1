"""Work that runs beside a step, such as a grammar's mask."""

import contextlib
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 0.1


class Task:
    """A helper thread starts on it at once. If that has not happened by the time it is needed, the waiter runs it."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        _helper.submit(self)

    def wait(self) -> None:
        """Leaves a failure in `error`, because the step that waits may serve others too."""
        with self._lock:
            if self._work is not None:
                try:
                    self._work()
                except Exception as error:
                    self.error = error
                self._work = None


class _Helper:
    """A thread that lives only while there is work, so that nothing has to stop it, or mend it after a fork."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, task: Task) -> None:
        if not threading.main_thread().is_alive():  # A daemon's work must not keep the process alive through this.
            return
        if self._thread is None or not self._thread.is_alive():
            self._tasks = queue.SimpleQueue()  # After a fork, the old one may have a task that is locked for good.
            self._thread = threading.Thread(target=self._serve, name="pyllm masks", daemon=False)
            try:
                self._thread.start()
            except RuntimeError:  # The process is ending, or has no threads left.
                return
        self._tasks.put(task)

    def _serve(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._tasks.get(timeout=_IDLE_SECONDS).wait()


_helper = _Helper()
