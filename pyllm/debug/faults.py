"""Sums up tensors, and finds the first that is not finite."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm import Activation, Model
from pyllm._graph import Backend
from pyllm.engine.observer import EVERY_OP

_CORNER = 3


class Summary(NamedTuple):
    """The statistics are of the finite values, and None without any."""

    shape: tuple[int, ...]
    minimum: float | None
    maximum: float | None
    mean: float | None
    rms: float | None
    nans: int
    infinities: int
    first: list[float]
    last: list[float]

    @staticmethod
    def of(values: NDArray[Any]) -> "Summary":
        flat = values.ravel()
        finite = flat[np.isfinite(flat)].astype(np.float64)
        nans = int(np.isnan(flat).sum())
        corners = flat[:_CORNER].tolist(), flat[-_CORNER:].tolist()
        summary = Summary(values.shape, None, None, None, None, nans, len(flat) - len(finite) - nans, *corners)
        if not len(finite):
            return summary
        rms = math.sqrt(np.mean(finite**2))
        return summary._replace(
            minimum=float(finite.min()), maximum=float(finite.max()), mean=float(finite.mean()), rms=rms
        )


class NotFinite(NamedTuple):
    activation: Activation
    inputs: dict[str, Summary | None]
    """None for weights and constants."""
    bad_weights: dict[str, int]
    """For those of the inputs that are weights with a NaN or an infinity, the first such row."""

    @property
    def position(self) -> int | None:
        """That of the first token that it spoils."""
        positions, values = self.activation.positions, self.activation.values
        return int(positions[np.argwhere(~np.isfinite(values))[0, 0]]) if len(positions) else None


class _FoundError(Exception):
    pass


def first_non_finite(model: Model, tokens: list[int], **options: Any) -> NotFinite | None:
    """The step stops there."""
    latest: dict[str, Summary] = {}

    def check(activation: Activation) -> None:
        summary = latest[activation.name] = Summary.of(activation.values)
        if summary.nans or summary.infinities:
            raise _FoundError(activation)

    try:
        model._observe(tokens, check, EVERY_OP, **options)
    except _FoundError as found:
        (activation,) = found.args
        rows = {name: _bad_row(model, name) for name in activation.inputs}
        inputs = {name: latest.get(name) for name in activation.inputs}
        return NotFinite(activation, inputs, {name: row for name, row in rows.items() if row is not None})
    return None


def _bad_row(model: Model, name: str) -> int | None:
    if (claim := model._open_network().weights.claims.get(name)) is None:
        return None
    return Backend(threads=1).find_non_finite_row(claim.stored.read(), claim.stored.type.code, claim.stored.shape[-1])
