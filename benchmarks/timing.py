"""Timing a call, and summing up the rounds of a measurement."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def timed(action: Callable[..., object], *arguments: Any, **options: Any) -> float:
    started = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
