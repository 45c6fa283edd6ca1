"""Fits a control vector to a network."""

import os
import reprlib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyllm import arguments, formats
from pyllm._graph import Backend
from pyllm.engine.network import Network
from pyllm.engine.options import ContextSettings
from pyllm.errors import ArgumentError, Error, ModelFileError
from pyllm.formats.control_vector import read_directions
from pyllm.formats.files import StrPath, quoted
from pyllm.nn.adapters import Factors

Directions: TypeAlias = StrPath | Mapping[int, ArrayLike]


def load_directions(
    source: Directions, layers: Container[int] | None, network: Network, settings: ContextSettings
) -> tuple[Factors, Path]:
    """The adapter, and where it came from."""
    if layers is not None and (not isinstance(layers, Container) or isinstance(layers, str | bytes)):
        raise ArgumentError(f"layers must be a range or a list of blocks' numbers, not {reprlib.repr(layers)}")
    given: Mapping[Any, Any]
    refusal: type[Error]
    if isinstance(source, Mapping):
        given, path, name, refusal = source, Path("arrays"), "the control vector", ArgumentError
    elif isinstance(source, str | os.PathLike):
        path = formats.resolve(source, adapter=True)
        given, name, refusal = read_directions(path), quoted(path), ModelFileError
    else:
        raise ArgumentError(f"a control vector is a path, or maps layers to arrays; not {reprlib.repr(source)}")

    widths = network.adaptable(settings).blocks
    stack = next(reversed(widths), "").rpartition(".")[0]  # With an encoder, that of the decoder.
    directions = {}
    for key, values in given.items():
        layer = arguments.integer("a control vector's layer", key)
        if layers is not None and layer not in layers:
            continue
        if (block := f"{stack}.{layer}") not in widths:
            raise refusal(f"{name} is for block {layer}, which the model does not have")
        if (direction := _finite_row(values, widths[block])) is None:
            raise refusal(f"{name} must have {widths[block]} finite numbers for block {layer}")
        directions[block] = direction
    if not directions:
        raise refusal(f"{name} has no direction{'' if layers is None else ' for these layers'}")
    return Factors(path.name, {}, {}, Backend(threads=1), directions), path


def _finite_row(values: Any, width: int) -> NDArray[np.float32] | None:
    try:
        with np.errstate(over="ignore"):
            row = np.array(values, np.float32).squeeze()
    except (TypeError, ValueError):
        return None
    return row if row.shape == (width,) and np.isfinite(row).all() else None
