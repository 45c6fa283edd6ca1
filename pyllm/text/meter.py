"""The time and the memory that one run of a template has used."""

import sys
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, TypeVar

from pyllm.errors import TemplateError
from pyllm.text.clock import Clock

T = TypeVar("T")

# What a template may use with no input at all. `Meter.allow_for` adds to the first three.
SECONDS = 2.0
MEMORY_BYTES = 64 << 20
VALUE_LENGTH = 8 << 20
MOST_SECONDS = 120.0
NESTING = 128
INTEGER_BITS = 1 << 14

OBJECT_BYTES = 96
"""About what a small object takes, with a pointer to it."""

_SWEEP_BYTES = 4 << 20


class LimitError(TemplateError):
    """A template has passed a limit, so there is no point in trying it on other messages."""


def exceeded(cause: str) -> LimitError:
    return LimitError(f"the chat template {cause}; give another with chat_template=")


class Meter:
    """Counts the memory of the values that are still alive.

    Real templates build their output by `text = text + piece`, which allocates far more than it ever holds. So the
    meter refers to every value, and now and then lets go of those that nothing else refers to.
    """

    def __init__(self, seconds: float) -> None:
        self._clock = Clock(seconds)
        self._memory, self._length = MEMORY_BYTES, VALUE_LENGTH
        self._values: dict[int, object] = {}
        self._shapes: dict[int, tuple[int, int]] = {}
        self._used, self._spent, self._next_sweep = 0, 0, _SWEEP_BYTES

    def allow_for(self, variables: Mapping[str, Any]) -> None:
        """Raises the limits in proportion to a template's input."""
        self._memory = self._length = sys.maxsize
        self._clock.allow(MOST_SECONDS)
        length = self.length(variables)
        # Several real templates look through all the messages for each of them.
        pairs = len(variables.get("messages", ())) ** 2
        self._clock.allow(min(SECONDS + length / 50_000 + pairs / 25_000, MOST_SECONDS))
        self._memory, self._length = MEMORY_BYTES + self._used + 128 * length, VALUE_LENGTH + 16 * length

    def tick(self) -> None:
        if self._clock.is_up():
            raise exceeded(f"takes more than its limit of {self._clock.seconds:.3g} seconds")

    def expect_length(self, length: int) -> None:
        """Refuses a value that would be about this long in print."""
        if length > self._length:
            raise exceeded(f"makes a value longer than its limit of {self._length:,} characters")

    def expect_bytes(self, size: int) -> None:
        if size > self._memory:
            raise exceeded(f"needs more memory than its limit of {self._memory:,} bytes")

    def spend(self, size: int) -> None:
        """Counts memory whose release cannot be seen."""
        self._spent += size
        self._grow(size)

    def hold(self, value: T) -> T:
        """Counts a value's own memory for as long as it lives."""
        self.tick()
        if id(value) not in self._values:
            self._values[id(value)] = value
            self._grow(sys.getsizeof(value) + OBJECT_BYTES)
        return value

    def admit(self, value: T) -> T:
        """Checks and counts a new value, with all that is in it."""
        self.length(value)
        return value

    def length(self, value: object) -> int:
        """About how long a value is in print. That also bounds the work of comparing, hashing or sorting it."""
        return self.shape(value)[0]

    def shape(self, value: Any, level: int = 0) -> tuple[int, int]:
        """The length and the depth. A list that holds another twice is twice as long, though it takes no memory."""
        if isinstance(value, str | bytes):
            self.expect_length(len(value))
            return len(self.hold(value)) + 4, 0
        if isinstance(value, int):
            expect_bits(bits := value.bit_length())
            self.hold(value)
            return bits // 3 + 4, 0
        if known := self._shapes.get(id(value)):
            return known
        if isinstance(value, range):
            return (len(value) + 3) * max(self.length(value.start), self.length(value.stop)), 1
        length, depth = 24, 0
        for part in _parts(value) if level <= NESTING else ():
            part_length, part_depth = self.shape(part, level + 1)
            length, depth = length + part_length, max(depth, part_depth + 1)
            self.expect_length(length)
        return self.record(value, length, depth if level <= NESTING else level)

    def record(self, value: object, length: int, depth: int) -> tuple[int, int]:
        """Checks and counts a value whose shape is known."""
        if depth > NESTING:
            raise exceeded(f"nests values more deeply than its limit of {NESTING} levels")
        self.expect_length(length)
        self._shapes[id(self.hold(value))] = length, depth
        return length, depth

    def _grow(self, size: int) -> None:
        self._used += size
        if self._used > self._next_sweep:
            self._sweep()
            self.expect_bytes(self._used)
            self._next_sweep = self._used + max(self._used // 4, _SWEEP_BYTES)

    def _sweep(self) -> None:
        values = self._values
        values[0] = object()
        unshared = sys.getrefcount(values[0])
        # A container comes after what it holds, so going backwards frees both.
        for key in reversed(list(values)):
            if sys.getrefcount(values[key]) <= unshared:
                del values[key]
                self._shapes.pop(key, None)
        self._used = self._spent + sum(map(sys.getsizeof, values.values())) + OBJECT_BYTES * len(values)


_current: ContextVar[Meter] = ContextVar("meter")
current = _current.get


@contextmanager
def metered(seconds: float) -> Iterator[Meter]:
    """Gives this thread a new `current` meter."""
    token = _current.set(Meter(seconds))
    try:
        yield current()
    finally:
        _current.reset(token)


def expect_bits(bits: int) -> None:
    if bits > INTEGER_BITS:
        raise exceeded(f"makes a number larger than its limit of {INTEGER_BITS:,} bits")


def _parts(value: object) -> Iterable[object]:
    """What printing a value prints too."""
    if isinstance(value, list | tuple | set | MappingView):
        return value  # type: ignore[return-value]
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return [value.__self__] if isinstance(value, MethodType) else ()
