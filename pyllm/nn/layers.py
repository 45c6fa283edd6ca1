"""Blocks with one matrix. Each adds the terms of any adapters, and names its result for eval callbacks."""

import itertools

from pyllm._graph import Tensor, Weight, expert_matmul, gather, matmul
from pyllm.nn.weights import Weights


class Embedding:
    """Looks up a row for each id."""

    def __init__(self, weights: Weights, rows: int, width: int) -> None:
        self.name = weights.prefix
        self.table = weights.table(rows, width)
        self._adapters = weights.adapters

    def __call__(self, ids: Tensor) -> Tensor:
        return self._adapters.after_lookup(self.name, self.table, ids, gather(self.table, ids)).named(self.name)


class Linear:
    """A product, then a scale and a bias if the file has them. Without a weight of its own it uses that of `tied`.

    With `heads`, there is a matrix for each head of [rows, heads, inputs].
    """

    def __init__(
        self, weights: Weights, inputs: int, outputs: int, *, heads: int | None = None, tied: Weights | None = None
    ) -> None:
        self.name = weights.prefix
        stack = (heads,) if heads else ()
        shape = *stack, outputs, inputs
        self.matrix = (
            weights.matrix(*shape) if not tied or weights.expects("weight") else weights.tied_matrix(tied, *shape)
        )
        has_scale = "scale" in weights and weights.shape("scale") == (1,)  # A longer one is a family's own.
        self.scale = weights.floats("scale", 1) if has_scale else None
        weights.unused.discard(weights.name("input_scale"))  # For activations in 4-bit floats, which we lack.
        self.bias = weights.optional("bias", *stack, outputs)
        self._adapters = weights.adapters

    def __call__(self, x: Tensor) -> Tensor:
        y = matmul(self.matrix, x)
        y = y * self.scale if self.scale else y
        y = self._adapters.after_product(self.name, self.matrix, x, y)
        return (y + self.bias if self.bias else y).named(self.name)


class Projections:
    """Products of one input, by name and size. The file may hold their matrices as one, under the name `merged`."""

    def __init__(self, weights: Weights, inputs: int, merged: str, **sizes: int) -> None:
        self.bounds = list(itertools.pairwise(itertools.accumulate(sizes.values(), initial=0)))
        self.is_merged = f"{merged}.weight" in weights
        stored = {merged: sum(sizes.values())} if self.is_merged else sizes
        self.products = [Linear(weights / name, inputs, size) for name, size in stored.items()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        results = [product(x) for product in self.products]
        return [results[0][:, start:stop] for start, stop in self.bounds] if self.is_merged else results


class ExpertLinear:
    """`Linear` for each of a token's chosen experts: [rows, (used,) inputs] to [rows, used, outputs]."""

    def __init__(self, weights: Weights, experts: int, inputs: int, outputs: int) -> None:
        self.name = weights.prefix
        self.matrices = weights.matrix(experts, outputs, inputs)
        self.scales = weights.per_expert("scale", experts, 1)
        weights.unused.discard(weights.name("input_scale"))
        self.biases = weights.per_expert("bias", experts, outputs)
        self._adapters = weights.adapters

    def __call__(self, x: Tensor, choices: Tensor) -> Tensor:
        def product(matrices: Weight, rows: Tensor) -> Tensor:
            return expert_matmul(matrices, rows, choices)

        y = product(self.matrices, x)
        y = y * gather(self.scales, choices) if self.scales else y
        y = self._adapters.after_product(self.name, self.matrices, x, y, product)
        return (y + gather(self.biases, choices) if self.biases else y).named(self.name)
