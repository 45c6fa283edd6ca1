"""Limits on the size of a constraint, and on the time to translate it: a short schema can multiply out without end."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from pyllm.errors import GrammarError
from pyllm.text.clock import Clock

SECONDS = 10.0
REGEX_LENGTH = 100_000
TEXT_LENGTH = 1_000_000
SCHEMA_VALUES = 100_000
LARK_LENGTH = 4_000_000

_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)


@contextmanager
def timed() -> Iterator[None]:
    """Starts the clock that `tick` reads, unless it is running."""
    token = _clock.set(_clock.get() or Clock(SECONDS))
    try:
        yield
    finally:
        _clock.reset(token)


def tick() -> None:
    if (clock := _clock.get()) and clock.is_up():
        raise GrammarError(
            f"the constraint is too complex to enforce: it passed the limit of {clock.seconds:g} seconds"
        )


def expect(where: str, count: int, limit: int, what: str = "characters") -> None:
    if count > limit:
        raise GrammarError(f"{where} is too large: it has more than the limit of {limit:,} {what}")


def expect_small_schema(document: object, where: str) -> None:
    """What a schema holds in several places counts each time."""
    values = length = 0

    def count(value: object) -> None:
        nonlocal values, length
        values += 1
        length += len(value) if isinstance(value, str) else 0
        expect(where, values, SCHEMA_VALUES, "keys and values")
        expect(where, length, TEXT_LENGTH)
        if isinstance(value, Mapping | list | tuple):
            for part in [*value, *value.values()] if isinstance(value, Mapping) else value:
                count(part)

    count(document)
