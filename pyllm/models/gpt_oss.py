"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from typing import Any

from pyllm import nn
from pyllm.formats import (
    DECODER,
    Metadata,
    PeriodicWindows,
    alternating,
    flag,
    full_precision,
    has,
    implied,
    number,
    own_output,
    rope_settings,
    size_of,
    transposed,
)

_TRUNCATE = "rope.scaling.yarn_truncate"
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_ALTERNATE = PeriodicWindows(2)
_GATE_AND_UP = alternating("ffn_gate_exps.weight", "ffn_up_exps.weight")


def _rope_settings(config: Metadata) -> dict[str, Any]:
    """YaRN's settings in config.json mean rounded bounds unless they say otherwise."""
    settings = rope_settings(config)
    return settings | {_TRUNCATE: settings.get(_TRUNCATE) is not False}


GPT_OSS = DECODER.extend(
    "gpt-oss",
    model_types={"gpt_oss": {}},
    defaults={"vocab_size": 201088, "num_hidden_layers": 36, "hidden_size": 2880, "intermediate_size": 2880}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
    | {"max_position_embeddings": 131072, "rope_theta": 150000.0, "rope_parameters": _YARN}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5},
    keys={"swiglu_limit": number("swiglu_limit"), "swiglu_alpha": number("swiglu_alpha")},
    groups={"rope": _rope_settings},
    required={"*.attn_*.bias": flag("attention_bias")},
    quantizations=("mxfp4",),
    blocks={
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": full_precision("ffn_gate_inp"),
        "mlp.experts.gate_up_proj": transposed(_GATE_AND_UP),
        "mlp.experts.gate_up_proj_blocks": _GATE_AND_UP,
        "mlp.experts.gate_up_proj_bias": alternating("ffn_gate_exps.bias", "ffn_up_exps.bias", axis=-1),
        "mlp.experts.down_proj": transposed("ffn_down_exps.weight"),
        "mlp.experts.down_proj_blocks": "ffn_down_exps.weight",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    },
    gguf_limits={
        "swiglu_limit": implied("swiglu_limit", 7),
        "swiglu_alpha": implied("swiglu_alpha", 1.702),
        "layer_types": _ALTERNATE.limit,
        "attention_bias": has("*.attn_output.bias"),
    },
    gguf_keys={"expert_feed_forward_length": size_of("*.ffn_down_exps.weight", -1)},
    gguf_groups={"windows": _ALTERNATE.keys, "output": own_output},
)


class _ClampedExperts(nn.Experts):
    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        super().__init__(config, weights)
        self.limit = config.positive("swiglu_limit", 7)
        self.sharpness = config.positive("swiglu_alpha", 1.702)

    def gated(self, gate: nn.Tensor, up: nn.Tensor) -> nn.Tensor:
        gate = nn.ops.minimum(gate, self.limit)
        up = nn.ops.maximum(nn.ops.minimum(up, self.limit), -self.limit)
        return gate * nn.ops.sigmoid(gate * self.sharpness) * (up + 1)


class GptOss(nn.Decoder):
    table = GPT_OSS
    required = ("output.weight", "*.attn_*.bias", "*.ffn_*.bias")
    feed_forward_norm = "post_attention_norm"

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        # The published models' files do not say whether YaRN's bounds are rounded, and none of them rounds.
        self.rope = nn.Rope(config, weights, interleaved=False, truncate=False)
        base = config.positive("rope.freq_base", 10000)
        if config.positive("rope.freq_base_swa", base) != base:
            raise config.keys.invalid("rope.freq_base_swa", f"the other layers' base of {base:g}")
        self.windows = config.windows(config.count("attention.sliding_window", least=0), period=2)
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.Attention(self.config, weights, layer, self.rope, window=self.windows[layer], sinks=True)

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return _ClampedExperts(self.config, weights)
