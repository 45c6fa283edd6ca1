"""Progress bars on stderr."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

Report: TypeAlias = Callable[[int, int], None]
"""Takes how much is done, and the total."""

# A bar for shorter work would only flicker, and importing it would delay the first token.
_QUIET_SECONDS = 0.3


@contextlib.contextmanager
def progress_bar(title: str, *, in_bytes: bool = False) -> Iterator[Report]:
    """The bar appears once the work has gone on for a while, and is erased at the end."""
    started: float | None = None
    draw: Report | None = None

    def report(done: int, total: int) -> None:
        nonlocal started, draw
        started = started or time.monotonic()
        if draw is None and time.monotonic() - started >= _QUIET_SECONDS:
            draw = stack.enter_context(_bar(title, in_bytes))
        if draw:
            draw(done, total)

    with contextlib.ExitStack() as stack:
        yield report


@contextlib.contextmanager
def _bar(title: str, in_bytes: bool) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    figures = [DownloadColumn(binary_units=True) if in_bytes else MofNCompleteColumn(), TimeRemainingColumn()]
    console = Console(stderr=True)
    with Progress(title, BarColumn(), *figures, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
