"""Eval callbacks: showing named tensors to Python while a step runs."""

import difflib
import fnmatch
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyllm import _runtime
from pyllm._graph import OUTPUTS, Tensor
from pyllm.engine.work import Work, output_rows
from pyllm.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class Activation:
    """A tensor that was just computed, for one batch of tokens. Its arrays are copies, and safe to keep."""

    name: str
    values: NDArray[np.float32]
    sequences: NDArray[np.int64]
    """The `seq` of each row."""
    positions: NDArray[np.int64]
    """The position of each row in its sequence."""


EvalCallback: TypeAlias = Callable[[Activation], NDArray[Any] | None]


class Observer:
    """Calls `on_eval` for the tensors whose names match one of some shell-style patterns."""

    def __init__(self, patterns: str | Sequence[str], on_eval: EvalCallback) -> None:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
            raise ArgumentError(f"tensor names must be a pattern or a list of patterns, not {patterns!r}")
        self.replacements = 0
        """How many tensors the callback has changed."""
        self._patterns = list(patterns)
        self._on_eval = on_eval

    def check(self, names: Sequence[str]) -> None:
        """Refuses a pattern that matches none of a model's tensors."""
        for pattern in self._patterns:
            if not fnmatch.filter(names, pattern):
                near = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
                raise ArgumentError(f"no tensor's name matches {pattern!r}; the nearest are {near}")

    def choose(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        chosen = {name for pattern in self._patterns for name in fnmatch.filter(named, pattern)}
        return {name: tensor for name, tensor in named.items() if name in chosen}

    def watch(
        self, chosen: Mapping[str, Tensor], batch: list[Work], numbers: Mapping[_runtime.Sequence, int]
    ) -> Callable[[int, NDArray[Any]], NDArray[Any] | None]:
        """The plan's callback for a batch whose sequences the user knows by these numbers."""
        names = list(chosen)
        sequences = np.repeat([numbers[work.sequence] for work in batch], [len(work.tokens) for work in batch])
        positions = np.concatenate([len(work.sequence) + np.arange(len(work.tokens)) for work in batch])
        kept = output_rows(batch)

        def show(index: int, values: NDArray[Any]) -> NDArray[Any] | None:
            if len(values) == 0:
                return None
            name = names[index]
            rows = kept if chosen[name].shape[0] == OUTPUTS else slice(None)
            replacement = self._on_eval(Activation(name, values, sequences[rows].copy(), positions[rows].copy()))
            if replacement is None:
                return None
            is_numbers = isinstance(replacement, np.ndarray) and replacement.dtype.kind in "biuf"
            if not is_numbers or replacement.shape != values.shape:
                found = f"{replacement.shape}" if is_numbers else reprlib.repr(replacement)
                raise ArgumentError(f"on_eval must return None or an array of {values.shape} for {name}, not {found}")
            self.replacements += 1
            return np.ascontiguousarray(replacement, values.dtype)

        return show
