"""Blocks with one weight. Each names its result after that weight, for eval callbacks."""

from pyllm._graph import Tensor, gather, matmul, rms_norm
from pyllm.nn.weights import Weights


class Embedding:
    """Looks up a row for each token id."""

    def __init__(self, weights: Weights, rows: int, width: int) -> None:
        self.name = weights.prefix
        self.table = weights.table(rows, width)

    def __call__(self, tokens: Tensor) -> Tensor:
        return gather(self.table, tokens).named(self.name)


class Linear:
    """A product, plus a bias if the file has one. Without a weight of its own it uses that of `tied`."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, *, tied: Weights | None = None) -> None:
        self.name = weights.prefix
        self.matrix = (weights if tied is None or "weight" in weights else tied).matrix(outputs, inputs)
        self.bias = weights.vector("bias", outputs) if "bias" in weights else None

    def __call__(self, x: Tensor) -> Tensor:
        y = matmul(self.matrix, x)
        return (y if self.bias is None else y + self.bias).named(self.name)


class RMSNorm:
    """Scales the last axis to a mean square of 1, then by a weight."""

    def __init__(self, weights: Weights, size: int, epsilon: float) -> None:
        self.name = weights.prefix
        self.scale = weights.vector("weight", size)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return (rms_norm(x, self.epsilon) * self.scale).named(self.name)
