"""The tensors of one run, from whichever engine or file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm import Activation, Model
from pyllm.engine.collector import Collector
from pyllm.engine.observer import EVERY_OP, matches
from pyllm.errors import ArgumentError
from pyllm.formats import TensorType
from pyllm.formats.files import opened, quoted, replacing

_HEADER = "#header"  # No tensor has this name.
_VERSION = 1


class Origin(NamedTuple):
    """How a tensor was computed."""

    op: str
    inputs: Sequence[str]
    device: str
    types: Sequence[str]
    """Those of the weights or the cache that the op reads."""


@dataclass
class Recording:
    tokens: list[int]
    engine: str
    """Two runs with the same engine, devices, weights and inputs give the same bits."""
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    """For every op in the order of their running, even if its values were not kept. Other engines have none."""

    def save(self, path: Path) -> None:
        """As a file that `numpy.load` reads too."""
        header = {"version": _VERSION, "tokens": self.tokens, "engine": self.engine, "origins": self.origins}
        arrays: dict[str, Any] = {_HEADER: np.array(json.dumps(header)), **self.values}
        try:
            with replacing(path) as file:
                np.savez(file, **arrays)
        except OSError as error:
            raise ArgumentError(f"cannot write {quoted(path)}: {error.strerror}") from None

    @staticmethod
    def load(path: Path) -> Recording:
        """A file without a header is any engine's arrays, under pyllm's names."""
        with opened(path, ArgumentError) as file:
            try:
                values = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
                header = json.loads(values.pop(_HEADER).item()) if _HEADER in values else None
                if not all(isinstance(each, np.ndarray) and each.dtype.kind in "fiu" for each in values.values()):
                    raise ValueError("it holds more than arrays of numbers")
                return Recording([], "saved arrays", values) if header is None else _with_header(header, values)
            except Exception as error:  # Each method of compression has errors of its own, and a size can be any.
                raise ArgumentError(f"{quoted(path)} is not a trace that can be read: {error}") from None


def _with_header(header: Any, values: dict[str, NDArray[Any]]) -> Recording:
    if header["version"] != _VERSION:
        raise ValueError(f"it has version {header['version']}, and this pyllm reads {_VERSION}")
    origins = {
        name: Origin(str(op), list(map(str, inputs)), str(device), [TensorType.named(each).name for each in types])
        for name, (op, inputs, device, types) in header["origins"].items()
    }
    return Recording(list(map(int, header["tokens"])), str(header["engine"]), values, origins)


def record(
    model: Model,
    tokens: list[int],
    names: Sequence[str] = EVERY_OP,
    *,
    on_eval: Callable[[Activation], NDArray[Any] | None] | None = None,
    **options: Any,
) -> Recording:
    """Keeps the tensors that match `names`. `on_eval` sees every op, after it has been recorded."""
    recording, collector = Recording(tokens, model._backend_name), Collector()
    claims, cache = model._open_network().weights.claims, [each.name for each in model._settings.kv_type]

    def keep(activation: Activation) -> NDArray[Any] | None:
        weights = [claims[name].type.name for name in activation.inputs if name in claims]
        types = cache if activation.op == "attention" else weights
        recording.origins[activation.name] = Origin(activation.op, activation.inputs, activation.device, types)
        if any(matches(activation.name, pattern) for pattern in names):
            collector.add(activation)
        return on_eval(activation) if on_eval else None

    model._observe(tokens, keep, list(dict.fromkeys([*EVERY_OP, *names])), **options)
    recording.values = collector.joined()
    return recording
