"""Gathers the tensors of one sequence from the batches that it takes."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm.engine.observer import Activation


class Collector:
    def __init__(self) -> None:
        self._parts: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)

    def add(self, activation: Activation) -> None:
        if len(activation.positions) or activation.name not in self._parts:  # A tensor without rows comes only once.
            self._parts[activation.name].append(activation.values)

    def joined(self) -> dict[str, NDArray[Any]]:
        """In the order in which they were computed."""
        return {name: _join(self._parts.pop(name)) for name in list(self._parts)}


def _join(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """Attention's weights grow wider from batch to batch."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].ndim > 1 and (width := parts[-1].shape[-1]) > parts[0].shape[-1]:
        parts = [np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, width - part.shape[-1])]) for part in parts]
    return np.concatenate(parts)
