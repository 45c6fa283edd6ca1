"""A limit on the processor time of one thread, which other requests therefore use none of."""

import time


class Clock:
    """Work that may run long asks `is_up` as it goes."""

    def __init__(self, seconds: float) -> None:
        self._started = time.thread_time()
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        """Sets the limit, which counts from the start."""
        self.seconds, self._next_look = seconds, 0.0

    def is_up(self) -> bool:
        # The wall clock is far cheaper to read than the processor's, and never runs slower.
        if (now := time.monotonic()) < self._next_look:
            return False
        left = self.seconds - (time.thread_time() - self._started)
        self._next_look = now + left
        return left <= 0
