"""Self-attention."""

from typing import Any

from pyllm import _graph as ops
from pyllm._graph import TOKENS, Tensor, Weight
from pyllm.nn.config import Config
from pyllm.nn.layers import Linear, Projections
from pyllm.nn.norms import Layer, RMSNorm
from pyllm.nn.weights import Weights

QKV_BIASES = "*.attn_[qkv]*.bias"
"""For `Architecture.required`: those of the queries, keys and values, apart or merged."""


def remember(name: str, keys: Tensor, values: Tensor | None = None, **options: int) -> Tensor:
    """`ops.remember`, with the usual name for callbacks. `name` is such as "blk.0.attn"."""
    return ops.remember(keys.named(f"{name}_keys"), values, **options)


def attend(name: str, queries: Tensor, memory: Tensor, **options: Any) -> Tensor:
    """`ops.attend`, likewise. Callbacks can then ask for its weights too."""
    return ops.attend(queries.named(f"{name}_queries"), memory, **options).named(f"{name}_heads")


class Attention:
    """Grouped-query attention with its projections, which the file may hold apart or as one "attn_qkv".

    Args:
        rope: What is done to queries and keys for their positions.
        scale: Of the scores. By default 1/√(key size).
        window: A query sees only positions that are less than this far away. 0 for all.
        block: A query sees ahead to the end of its block of this many tokens, which may be `WHOLE_SEQUENCE`.
        softcap: A limit that the scaled scores are bent to stay within. 0 for none.
        head_norms: Each query and key goes through an RMS norm, before `rope`.
        sinks: Each head has a score that joins the softmax and has no value.
        bias: Added to the scores by distance, as `ops.attend` describes.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        layer: int,
        rope: Layer | None,
        *,
        scale: float | None = None,
        window: int = 0,
        block: int = 1,
        softcap: float = 0,
        head_norms: bool = False,
        sinks: bool = False,
        bias: Weight | None = None,
    ) -> None:
        self.name = weights.name("attn")
        heads, kv_heads = config.heads[layer], config.kv_heads[layer]
        self.shapes = [(heads, config.key_size), (kv_heads, config.key_size), (kv_heads, config.value_size)]
        queries, keys, values = (count * size for count, size in self.shapes)
        self.inputs = Projections(weights, config.width, "attn_qkv", attn_q=queries, attn_k=keys, attn_v=values)
        self.norms = [
            RMSNorm(weights / f"attn_{part}_norm", config.key_size, config.rms_epsilon) for part in "qk" if head_norms
        ]
        self.sinks = weights.floats("attn_sinks.weight", heads) if sinks else None
        self.output = Linear(weights / "attn_output", heads * config.value_size, config.width)
        self.scale = scale or config.key_size**-0.5
        self.rope, self.window, self.block, self.softcap, self.bias = rope, window, block, softcap, bias

    def __call__(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project(x)
        if self.norms:
            queries, keys = self.norms[0](queries), self.norms[1](keys)
        if self.rope:
            queries, keys = self.rope(queries), self.rope(keys)
        memory = remember(self.name, keys, values, window=self.window, block=self.block)
        heads = attend(
            self.name, queries, memory, scale=self.scale, softcap=self.softcap, sinks=self.sinks, bias=self.bias
        )
        return self.output(heads.reshape(TOKENS, -1)).named(f"{self.name}_out")

    def project(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, as [tokens, heads, size]."""
        return [part.reshape(TOKENS, *shape) for part, shape in zip(self.inputs(x), self.shapes, strict=True)]
