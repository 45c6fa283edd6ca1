"""Norms. Each names its result after its weight, for eval callbacks."""

from collections.abc import Callable
from typing import TypeAlias

from pyllm._graph import Tensor, layer_norm, rms_norm, tanh
from pyllm.nn.weights import Weights

Layer: TypeAlias = Callable[[Tensor], Tensor]


class RMSNorm:
    """Scales the last axis to a mean square of 1, then by a weight."""

    def __init__(self, weights: Weights, size: int, epsilon: float) -> None:
        self.name = weights.prefix
        self.scale = weights.floats("weight", size)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return (rms_norm(x, self.epsilon) * self.scale).named(self.name)


class LayerNorm:
    """Gives the last axis a mean of 0 and a variance of 1, then applies a weight, and a bias if the file has one."""

    def __init__(self, weights: Weights, size: int, epsilon: float) -> None:
        self.name = weights.prefix
        self.scale = weights.floats("weight", size)
        self.bias = weights.optional("bias", size)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        y = layer_norm(x, self.epsilon) * self.scale
        return (y + self.bias if self.bias else y).named(self.name)


def softcap(x: Tensor, limit: float) -> Tensor:
    """Bends `x` to stay within `limit`, unless that is 0."""
    return tanh(x / limit) * limit if limit else x
