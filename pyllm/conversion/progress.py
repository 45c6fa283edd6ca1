"""How a long job reports its progress, and is cancelled."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

from pyllm import arguments
from pyllm.errors import CancelledError
from pyllm.progress import progress_bar

Progress: TypeAlias = bool | Callable[[int, int], bool | None] | None
"""Whether to draw a bar, which by default a terminal gets. Or a function of what is done and the total, which can
return False to cancel."""


@contextlib.contextmanager
def advancing(progress: Progress, title: str, total: int, *, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes how much more is done."""
    if not callable(progress) and progress is not None:
        arguments.flag("progress", progress)
    has_bar = progress is True or (progress is None and sys.stderr is not None and sys.stderr.isatty())
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if callable(report) and (answer := report(done, total)) is not None and not answer:
            raise CancelledError("the progress callback cancelled the work")

    with progress_bar(title, in_bytes=in_bytes) if has_bar else contextlib.nullcontext(progress) as report:
        advance(0)
        yield advance
