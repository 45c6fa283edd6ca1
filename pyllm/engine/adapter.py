"""Adapters as callers hold them and choose among them."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from pyllm import arguments
from pyllm.errors import ArgumentError, StateError
from pyllm.nn.adapters import Factors

_LARGEST_SCALE = 1e38


class Adapter:
    """A change to one model. Get one from `Model.load_lora` or `Model.load_control_vector`, and give it as `lora=`."""

    def __init__(self, factors: Factors, scale: float, path: Path) -> None:
        self._factors: Factors | None = factors
        self._scale = scale
        self._path = path

    @property
    def scale(self) -> float:
        """Its strength, unless a call gives another."""
        return self._scale

    def close(self) -> None:
        """Free its memory, once the requests and contexts that already use it have ended. Closing twice is harmless."""
        self._factors = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Adapter at scale {self._scale:g} from {os.fspath(self._path)!r}>"


Lora: TypeAlias = Adapter | Sequence[Adapter] | Mapping[Adapter, float] | None
"""What `lora=` takes."""

AdapterMix: TypeAlias = tuple[tuple[Factors, float], ...]
"""The adapters of a sequence with their scales, none of which is 0."""


def checked_scale(value: object) -> float:
    return arguments.number("an adapter's scale", value, -_LARGEST_SCALE, _LARGEST_SCALE)


def scales_of(lora: object) -> dict[Adapter, float]:
    """The adapters that a `lora=` names, each with its scale."""
    if lora is None:
        return {}
    adapters: list[Any] = list(lora) if isinstance(lora, list | tuple | Mapping) else [lora]
    if not all(isinstance(adapter, Adapter) for adapter in adapters):
        raise ArgumentError(
            "lora must be an adapter from load_lora, a list of them, or a mapping from them to scales, "
            f"not {reprlib.repr(lora)}"
        )
    if len(set(adapters)) < len(adapters):
        raise ArgumentError("lora lists an adapter twice; a mapping can give it another scale")
    return {each: checked_scale(lora[each]) if isinstance(lora, Mapping) else each.scale for each in adapters}


def parse_mix(lora: object) -> AdapterMix:
    """Equal choices give equal results, however they are spelled."""
    mix = []
    for adapter, scale in scales_of(lora).items():
        if (factors := adapter._factors) is None:
            raise StateError(f"{adapter} is closed")
        if scale:
            mix.append((factors, scale))
    return tuple(sorted(mix, key=lambda member: member[0].number))
