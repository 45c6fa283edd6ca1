"""Convolutions along a sequence."""

from pyllm._graph import Tensor, neighbours
from pyllm.nn.weights import Weights


class DepthwiseConvolution:
    """Mixes each of [tokens, channels] with the same channel of nearby tokens, and adds a bias if the file has one.

    If `causal`, the last tap is on the token itself. Otherwise the middle one is.
    """

    def __init__(self, weights: Weights, channels: int, taps: int, *, causal: bool = True) -> None:
        self.name = weights.prefix
        self.kernel = weights.transposed("weight", channels, taps)
        self.bias = weights.optional("bias", channels)
        self.after = 0 if causal else taps // 2
        self.before = taps - 1 - self.after

    def __call__(self, x: Tensor) -> Tensor:
        y = (neighbours(x, self.before, self.after) * self.kernel).sum(axis=1)
        return (y + self.bias if self.bias else y).named(self.name)
