"""SmallThinker: experts with ReLU, which are chosen before attention. Beside sliding layers, full ones have no RoPE."""

from pyllm import nn
from pyllm.formats import DECODER, PeriodicWindows, array, full_precision, implied, integer, size_of

_PERIOD = 4
_WINDOWS = PeriodicWindows(_PERIOD, full_first=True, is_optional=True)


def _usual_rope_layers(config: nn.Config) -> list[int]:
    slides = any(config.windows(period=_PERIOD, full_first=True))
    return [int(layer % _PERIOD > 0 or not slides) for layer in range(config.layers)]


SMALLTHINKER = DECODER.extend(
    "smallthinker",
    model_types={"smallthinker": {}},
    defaults={"vocab_size": 151936, "hidden_size": 1536, "max_position_embeddings": 131072, "rope_theta": 1e6}
    | {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 128, "sliding_window_size": 4096}
    | {"moe_num_primary_experts": 32, "moe_num_active_primary_experts": 4, "moe_ffn_hidden_size": 768}
    | {"tie_word_embeddings": True},
    requires={
        "hidden_act": ["relu"],
        "use_qk_norm": [False],
        "moe_enable_early_router": [True],
        "moe_enable_secondary_experts": [False],
        "moe_shared_primary_experts": [0],
    },
    keys={
        "feed_forward_length": integer("moe_ffn_hidden_size"),
        "expert_count": integer("moe_num_primary_experts"),
        "expert_used_count": integer("moe_num_active_primary_experts"),
        "expert_gating_func": lambda config: 1 if config.flag("moe_primary_router_apply_softmax", False) else 2,
        "attention.sliding_window": lambda config: (
            config.integer("sliding_window_size", None) if "sliding_window_layout" in config else None
        ),
        "attention.sliding_window_pattern": array("sliding_window_layout"),
        "rope.layers": lambda config: config.array("rope_layout") if "rope_layout" in config else 1,
    },
    blocks={
        "block_sparse_moe.primary_router": full_precision("ffn_gate_inp"),
        "block_sparse_moe.experts.*.gate": "ffn_gate_exps",
        "block_sparse_moe.experts.*.up": "ffn_up_exps",
        "block_sparse_moe.experts.*.down": "ffn_down_exps",
    },
    gguf_limits={
        "sliding_window_layout": _WINDOWS.limit,
        "rope_layout": implied("rope.layers", lambda model: _usual_rope_layers(nn.Config(model.keys, 1))),
    },
    gguf_keys={"expert_feed_forward_length": size_of("*.ffn_down_exps.weight", -1)},
    gguf_groups={"windows": _WINDOWS.keys, "rope": lambda model: {"rope.layers": None}},
)


class SmallThinker(nn.Decoder):
    table = SMALLTHINKER

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = self.sliding_rope = nn.Rope(config, weights, interleaved=False)
        if base := config.positive("rope.freq_base_swa", 0):
            self.sliding_rope = nn.Rope(config, weights, interleaved=False, sliding_base=base)
        self.windows = config.windows(period=_PERIOD, full_first=True)
        # Only a folder lists the layers that have RoPE.
        self.has_rope = config.keys.per_layer("rope.layers", config.layers, _usual_rope_layers(config))
        super().__init__(config, weights)

    def make_block(self, weights: nn.Weights, layer: int) -> nn.AnyBlock:
        attention = nn.Residual(self.make_norm(weights / "attn_norm"), self.make_mixer(weights, layer))
        norm = self.make_norm(weights / "ffn_norm")
        experts = nn.Experts(self.config, weights, activation=nn.ops.relu)

        def block(x: nn.Tensor, narrow: nn.Layer) -> nn.Tensor:
            attended = narrow(attention(x))
            return attended + experts(norm(attended), routed_by=narrow(x)).named(weights.name("ffn_out"))

        return block

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        window = self.windows[layer]
        rope = self.sliding_rope if window else self.rope
        return nn.Attention(self.config, weights, layer, rope if self.has_rope[layer] else None, window=window)
