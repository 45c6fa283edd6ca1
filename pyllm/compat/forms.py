"""The looser forms in which llama-cpp-python takes its arguments. What is in no such form is left to be refused."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def listed(value: Any) -> Any:
    """A deque, an array, a column of a table or a generator, as a list."""
    return list(value) if np.iterable(value) and not isinstance(value, str | bytes | Mapping) else value


def rounded_up(value: Any) -> Any:
    """A limit that a program has computed, such as half of the context."""
    return math.ceil(value) if isinstance(value, float | np.floating) and math.isfinite(value) else value


def as_share(value: Any) -> Any:
    """Beyond 0 and 1, a filter does what it does at those."""
    return min(max(value, 0), 1) if isinstance(value, int | float | np.floating) else value
