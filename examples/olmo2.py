"""OLMo 2, which pyllm lacks, from outside the package. Run it as: olmo2.py MODEL"""

import sys

import pyllm
from pyllm import nn
from pyllm.formats import DECODER


class Attention(nn.Attention):
    """Queries and keys each get one norm over all their heads."""

    def __init__(self, config: nn.Config, weights: nn.Weights, layer: int, rope: nn.Rope) -> None:
        super().__init__(config, weights, layer, rope)
        self.query_norm = nn.RMSNorm(weights / "attn_q_norm", config.heads[layer] * config.key_size, config.rms_epsilon)
        self.key_norm = nn.RMSNorm(
            weights / "attn_k_norm", config.kv_heads[layer] * config.key_size, config.rms_epsilon
        )

    def project(self, x: nn.Tensor) -> list[nn.Tensor]:
        queries, keys, values = self.inputs(x)
        parts = self.query_norm(queries), self.key_norm(keys), values
        return [part.reshape(nn.TOKENS, *shape) for part, shape in zip(parts, self.shapes, strict=True)]


@pyllm.register_architecture
class Olmo2(nn.Decoder):
    table = DECODER.extend(
        "olmo2",
        model_types={"olmo2": {"vocab_size": 50304, "rms_norm_eps": 1e-5}},
        blocks={
            "self_attn.q_norm": "attn_q_norm",
            "self_attn.k_norm": "attn_k_norm",
            "post_attention_layernorm": "post_attention_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        },
    )

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=False)
        super().__init__(config, weights)

    def make_block(self, weights: nn.Weights, layer: int) -> nn.AnyBlock:
        def branch(body: nn.Layer, norm: str) -> nn.Residual:  # Its norm comes after it, and there is none before.
            return nn.Residual(lambda x: x, body, self.make_norm(weights / norm))

        return nn.Block(
            weights,
            branch(Attention(self.config, weights, layer, self.rope), "post_attention_norm"),
            branch(self.make_feed_forward(weights, layer), "post_ffw_norm"),
        )


if __name__ == "__main__":
    print(ascii(pyllm.load(sys.argv[1]).generate("Once upon a time", max_tokens=32).text))
