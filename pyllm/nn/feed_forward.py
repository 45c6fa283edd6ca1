"""The dense feed-forward network."""

from typing import Literal

from pyllm._graph import Tensor, relu, silu
from pyllm.nn.config import Config
from pyllm.nn.layers import Linear
from pyllm.nn.norms import Layer
from pyllm.nn.weights import Weights


def relu_squared(x: Tensor) -> Tensor:
    """max(x, 0)²."""
    positive = relu(x)
    return positive * positive


class MLP:
    """Two or three projections, which have biases and scales if the file does. `suffix` ends the weights' names.

    The `gate` says what goes into the last:

        "parallel"     activation(gate(x)) * up(x)
        "merged"       the same, with the gate's rows stored before those of `up`
        "sequential"   activation(gate(up(x)))
        None           activation(up(x))

    If the file has "ffn.act.scales", the activation is divided by those.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        hidden: int,
        suffix: str = "",
        *,
        activation: Layer = silu,
        gate: Literal["parallel", "merged", "sequential"] | None = "parallel",
    ) -> None:
        self.kind, self.hidden, self.activation = gate, hidden, activation
        if gate in ("parallel", "sequential"):
            self.gate = Linear(weights / f"ffn_gate{suffix}", config.width if gate == "parallel" else hidden, hidden)
        self.up = Linear(weights / f"ffn_up{suffix}", config.width, 2 * hidden if gate == "merged" else hidden)
        self.divisors = weights.optional(f"ffn{suffix}.act.scales", hidden)
        self.down = Linear(weights / f"ffn_down{suffix}", hidden, config.width)

    def __call__(self, x: Tensor) -> Tensor:
        match self.kind:
            case "parallel":
                inner = self.activate(self.gate(x)) * self.up(x)
            case "merged":
                both = self.up(x)
                inner = self.activate(both[..., : self.hidden]) * both[..., self.hidden :]
            case "sequential":
                inner = self.activate(self.gate(self.up(x)))
            case None:
                inner = self.activate(self.up(x))
        return self.down(inner)

    def activate(self, x: Tensor) -> Tensor:
        """The activation, divided by its stored scales if there are any."""
        return self.activation(x) / self.divisors if self.divisors else self.activation(x)
