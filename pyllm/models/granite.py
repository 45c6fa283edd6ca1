"""Granite, dense and with experts: Llama with four scales."""

from pyllm import nn
from pyllm.formats import full_precision, integer, number, split
from pyllm.models.llama import LLAMA

_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}

GRANITE = LLAMA.extend(
    "granite",
    model_types={"granite": {}},
    defaults={"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1},
    requires={"is_causal": [True]},
    keys={
        "attention.sliding_window": None,  # Its code has no window, whatever config.json says.
        "embedding_scale": number("embedding_multiplier"),
        "attention.scale": number("attention_multiplier"),
        "residual_scale": number("residual_multiplier"),
        "logit_scale": number("logits_scaling"),
    },
)

GRANITE_MOE = GRANITE.extend(
    "granitemoe",
    model_types={"granitemoe": _EXPERTS, "granitemoeshared": _EXPERTS},
    keys={"expert_shared_feed_forward_length": integer("shared_intermediate_size")},
    blocks={
        "block_sparse_moe.router.layer": full_precision("ffn_gate_inp"),
        "block_sparse_moe.input_linear": split("ffn_gate_exps", "ffn_up_exps"),
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "shared_mlp.input_linear": split("ffn_gate_shexp", "ffn_up_shexp"),
        "shared_mlp.output_linear": "ffn_down_shexp",
        # The experts as transformers 5 holds them, and may save them.
        "block_sparse_moe.router": full_precision("ffn_gate_inp"),
        "block_sparse_moe.experts.gate_up_proj": split("ffn_gate_exps.weight", "ffn_up_exps.weight"),
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    },
)


class Granite(nn.Decoder):
    table = GRANITE

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        # Despite its name, this key is the switch for RoPE, though not in granitemoe.
        has_rope = self.table is GRANITE_MOE or config.keys.flag("rope.scaling.finetuned", True)
        self.rope = nn.Rope(config, weights, interleaved=True) if has_rope else None
        self.windows = config.windows()
        self.embedding_scale = config.positive("embedding_scale", 1)
        self.attention_scale = config.positive("attention.scale", 0)
        self.residual_scale = config.positive("residual_scale", 1)
        self.logit_divisor = config.positive("logit_scale")
        super().__init__(config, weights)

    def make_block(self, weights: nn.Weights, layer: int) -> nn.Block:
        def branch(norm: str, body: nn.Layer) -> nn.Residual:
            return nn.Residual(self.make_norm(weights / norm), body, scale=self.residual_scale)

        window = self.windows[layer]
        attention = nn.Attention(self.config, weights, layer, self.rope, scale=self.attention_scale, window=window)
        return nn.Block(
            weights, branch("attn_norm", attention), branch("ffn_norm", self.make_feed_forward(weights, layer))
        )

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        # Not in `embed`, because embeddings that a caller gives are scaled too.
        return super().forward(x * self.embedding_scale, batch)

    def logits(self, hidden: nn.Tensor) -> nn.Tensor:
        return super().logits(hidden) / self.logit_divisor


class GraniteMoe(Granite):
    table = GRANITE_MOE
