"""The usual stack of blocks, for families to override part by part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from pyllm._graph import Tensor, select_outputs
from pyllm.errors import UnsupportedError
from pyllm.nn.architecture import Architecture
from pyllm.nn.batch import Batch
from pyllm.nn.config import Config
from pyllm.nn.experts import Experts
from pyllm.nn.feed_forward import MLP
from pyllm.nn.layers import Embedding, Linear
from pyllm.nn.norms import Layer, RMSNorm
from pyllm.nn.weights import Weights

AnyBlock: TypeAlias = Callable[[Tensor, Layer], Tensor]
"""Gets the residual stream, and a function to pass it through once it has no more need of other tokens' rows. In the
last block that function drops the rows that nobody asked for. Using it is optional."""


def end_block(weights: Weights, x: Tensor) -> Tensor:
    """The residual stream after the block of these weights: with any control vectors added, and named "out"."""
    return weights.adapters.after_block(weights.prefix, x).named(weights.name("out"))


@dataclass
class Residual:
    """x + scale * post_norm(body(norm(x)))"""

    norm: Layer
    body: Layer
    post_norm: Layer | None = None
    scale: float = 1

    def __call__(self, x: Tensor, name: str | None = None) -> Tensor:
        """`name` is for the result of the body, unless that has used it already."""
        y = self.body(self.norm(x))
        y = y.named(name) if name and name not in y.graph else y
        y = self.post_norm(y) if self.post_norm else y
        return x + (y if self.scale == 1 else y * self.scale)


@dataclass
class Block:
    """A branch that mixes tokens, then one that treats each alone."""

    weights: Weights
    mixer: Residual
    feed_forward: Residual | None = None

    def __call__(self, x: Tensor, narrow: Layer) -> Tensor:
        x = narrow(self.mixer(x, self.weights.name("attn_out")))
        return self.feed_forward(x, self.weights.name("ffn_out")) if self.feed_forward else x


class Decoder(Architecture):
    """An embedding, pre-norm blocks, a norm and an output matrix, which is tied to the embedding if the file has none.

    The `make_` methods run within `__init__`, so a family sets up what they need before it calls that.
    """

    feed_forward_norm = "ffn_norm"
    has_output = True
    """Whether it gives logits, if the file does not say."""
    may_see_ahead = False
    """Whether the family acts on the key "attention.causal"."""

    def __init__(self, config: Config, weights: Weights) -> None:
        if not (self.may_see_ahead or self.unmasks or config.keys.flag("attention.causal", True)):
            raise UnsupportedError(f"'attention.causal' is false, but {self.table.architecture} can only look back")
        self.config, self.weights = config, weights
        self.embedding = Embedding(weights / "token_embd", config.vocabulary_size, config.width)
        self.blocks = [self.make_block(weights / f"blk.{layer}", layer) for layer in range(config.layers)]
        self.norm = self.make_norm(weights / "output_norm")
        if config.keys.flag("has_output", self.has_output):
            self.output = Linear(weights / "output", config.width, config.vocabulary_size, tied=weights / "token_embd")
        for layer in range(config.layers, config.stored_layers):
            (weights / f"blk.{layer}").ignore()

    def make_block(self, weights: Weights, layer: int) -> AnyBlock:
        """One layer: a mixer and then a feed-forward part, each with a norm before it and a residual."""
        return Block(
            weights,
            Residual(self.make_norm(weights / "attn_norm"), self.make_mixer(weights, layer)),
            Residual(self.make_norm(weights / self.feed_forward_norm), self.make_feed_forward(weights, layer)),
        )

    def make_norm(self, weights: Weights) -> Layer:
        """Each norm of the residual stream. By default an RMS norm."""
        return RMSNorm(weights, self.config.width, self.config.rms_epsilon)

    def make_mixer(self, weights: Weights, layer: int) -> Layer:
        """Attention, or what a family has in its place."""
        raise NotImplementedError

    def make_feed_forward(self, weights: Weights, layer: int) -> Layer:
        """Experts if the layer has them, and else an MLP."""
        if self.has_experts(layer):
            return Experts(self.config, weights)
        return MLP(self.config, weights, self.config.feed_forward_widths[layer])

    def has_experts(self, layer: int) -> bool:
        """In a model with experts, all layers do but the leading dense ones."""
        return self.config.experts > 0 and layer >= self.config.count("leading_dense_block_count", 0, least=0)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x.named("blk.0.in")
        for layer, block in enumerate(self.blocks):
            x = block(x, select_outputs if layer == len(self.blocks) - 1 else lambda rows: rows)
            x = end_block(self.weights / f"blk.{layer}", x)
        return self.norm(x)
