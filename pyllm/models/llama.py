"""Llama, Mistral and Mixtral."""

from collections.abc import Callable

from pyllm import nn
from pyllm.formats import DECODER, full_precision, interleaved, split

_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

LLAMA = DECODER.extend(
    "llama",
    model_types={"llama": {}, "mistral": _MISTRAL | {"sliding_window": 4096}, "mixtral": _MISTRAL | _MIXTRAL},
    blocks={
        "self_attn.q_proj": interleaved("attn_q"),
        "self_attn.k_proj": interleaved("attn_k"),
        "block_sparse_moe.gate": full_precision("ffn_gate_inp"),
        "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.*.w2": "ffn_down_exps",
        "block_sparse_moe.experts.*.w3": "ffn_up_exps",
        # The experts as transformers 5 holds them, and may save them.
        "mlp.gate": full_precision("ffn_gate_inp"),
        "mlp.experts.gate_up_proj": split("ffn_gate_exps.weight", "ffn_up_exps.weight"),
        "mlp.experts.down_proj": "ffn_down_exps.weight",
    },
)


class Block:
    def __init__(self, config: nn.Config, weights: nn.Weights, layer: int, attention: nn.Attention) -> None:
        self.name = weights.prefix
        self.attention_norm = nn.RMSNorm(weights / "attn_norm", config.width, config.rms_epsilon)
        self.attention = attention
        self.feed_forward_norm = nn.RMSNorm(weights / "ffn_norm", config.width, config.rms_epsilon)
        self.feed_forward = (nn.Experts if config.experts else nn.MLP)(
            config, weights, config.feed_forward_widths[layer]
        )
        self.is_last = layer == config.layers - 1

    def __call__(self, x: nn.Tensor, add: Callable[[nn.Tensor, nn.Tensor], nn.Tensor]) -> nn.Tensor:
        x = add(x, self.attention(self.attention_norm(x)))
        if self.is_last:
            x = nn.select_outputs(x)
        y = self.feed_forward(self.feed_forward_norm(x)).named(f"{self.name}.ffn_out")
        return add(x, y).named(f"{self.name}.out")


class Llama(nn.Architecture):
    table = LLAMA

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.embedding = nn.Embedding(weights / "token_embd", config.vocabulary_size, config.width)
        rope = self.make_rope(config, weights)
        self.blocks = []
        for layer in range(config.layers):
            scope = weights / f"blk.{layer}"
            self.blocks.append(Block(config, scope, layer, self.make_attention(config, scope, layer, rope)))
        self.norm = nn.RMSNorm(weights / "output_norm", config.width, config.rms_epsilon)
        self.output = nn.Linear(weights / "output", config.width, config.vocabulary_size, tied=weights / "token_embd")

    def make_rope(self, config: nn.Config, weights: nn.Weights) -> nn.Rope | None:
        return nn.Rope(config, weights, interleaved=True)

    def make_attention(self, config: nn.Config, weights: nn.Weights, layer: int, rope: nn.Rope | None) -> nn.Attention:
        return nn.Attention(config, weights, layer, rope)

    def embed(self, tokens: nn.Tensor) -> nn.Tensor:
        return self.embedding(tokens)

    def add_branch(self, x: nn.Tensor, branch: nn.Tensor) -> nn.Tensor:
        return x + branch

    def forward(self, tokens: nn.Tensor) -> nn.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.add_branch)
        return self.output(self.norm(x))
