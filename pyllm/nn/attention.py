"""Self-attention."""

from pyllm._graph import TOKENS, Tensor, attention
from pyllm.nn.config import Config
from pyllm.nn.layers import Linear
from pyllm.nn.rope import Rope
from pyllm.nn.weights import Weights


class Attention:
    """Causal grouped-query attention with its four projections. The scale defaults to 1/√(key size)."""

    def __init__(
        self, config: Config, weights: Weights, layer: int, rope: Rope | None, scale: float | None = None
    ) -> None:
        self.name = weights.name("attn_out")
        self.heads, self.kv_heads = config.heads[layer], config.kv_heads[layer]
        self.query = Linear(weights / "attn_q", config.width, self.heads * config.key_size)
        self.key = Linear(weights / "attn_k", config.width, self.kv_heads * config.key_size)
        self.value = Linear(weights / "attn_v", config.width, self.kv_heads * config.value_size)
        self.output = Linear(weights / "attn_output", self.heads * config.value_size, config.width)
        self.rope = rope
        self.scale = scale or config.key_size**-0.5
        self.window = config.windows[layer]

    def __call__(self, x: Tensor) -> Tensor:
        queries = self.query(x).reshape(TOKENS, self.heads, -1)
        keys = self.key(x).reshape(TOKENS, self.kv_heads, -1)
        values = self.value(x).reshape(TOKENS, self.kv_heads, -1)
        if self.rope:
            queries, keys = self.rope(queries), self.rope(keys)
        heads = attention(queries, keys, values, scale=self.scale, window=self.window)
        return self.output(heads.reshape(TOKENS, -1)).named(self.name)
