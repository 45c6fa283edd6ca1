"""Qwen2 and Qwen3, dense and with experts."""

from typing import ClassVar

import numpy as np

from pyllm import nn
from pyllm.formats import (
    DECODER,
    STACKED_EXPERTS,
    Opened,
    flag,
    full_precision,
    heads_fill_width,
    implied,
    integer,
    lacks,
    own_output,
    provided,
    size_of,
    switched_windows,
    when,
)

_EXPERT_KEYS = {
    "expert_count": integer("num_local_experts", "num_experts"),
    "expert_feed_forward_length": integer("moe_intermediate_size"),
    "expert_weights_norm": flag("norm_topk_prob"),
}
_ALL_SPARSE = {"mlp_only_layers or decoder_sparse_step": lacks("*.ffn_up.weight")}
_MOE = {"hidden_size": 2048, "num_hidden_layers": 24, "norm_topk_prob": False}
_QWEN2_VL = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80}
_QWEN3_VL = {"rope_theta": 5e5, "head_dim": 128, "max_position_embeddings": 128000}


def _has_no_window(model: Opened) -> bool:
    slides = model.keys.get("attention.sliding_window_pattern", [True])
    return not model.keys.get("attention.sliding_window") or not np.any(slides)


QWEN2 = DECODER.extend(
    "qwen2",
    model_types={"qwen2": {}, "qwen2_vl": _QWEN2_VL, "qwen2_5_vl": _QWEN2_VL},
    defaults={"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
    | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    keys={"attention.sliding_window": None, "attention.sliding_window_pattern": None},
    groups={"windows": switched_windows},
    required={nn.QKV_BIASES: lambda config: config.flag("qkv_bias", True)},
    gguf_limits={"use_sliding_window": provided(_has_no_window, "full attention"), "head_dim": heads_fill_width},
)

QWEN2_MOE = QWEN2.extend(
    "qwen2moe",
    model_types={"qwen2_moe": {}},
    defaults=_MOE
    | {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
    # Versions of transformers disagree on which layers would slide.
    requires={"use_sliding_window": [False]},
    keys=_EXPERT_KEYS,
    blocks=STACKED_EXPERTS
    | {f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
    | {"mlp.shared_expert_gate": full_precision("ffn_gate_inp_shexp")},
    gguf_limits=_ALL_SPARSE | {"norm_topk_prob": implied("expert_weights_norm", False)},
    gguf_keys={"expert_shared_feed_forward_length": size_of("*.ffn_up_shexp.weight", 0)},
    gguf_groups={"output": own_output},
)

QWEN3 = QWEN2.extend(
    "qwen3",
    model_types={"qwen3": {"head_dim": 128}, "qwen3_vl": _QWEN3_VL},
    required=dict.fromkeys([nn.QKV_BIASES, "*.attn_output.bias"], flag("attention_bias")),
    blocks={"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
    gguf_limits={"head_dim": None, "architectures": None, "attention_bias": lacks("*.attn_output.bias")},
)

QWEN3_MOE = QWEN3.extend(
    "qwen3moe",
    model_types={"qwen3_moe": {}},
    defaults=_MOE
    | {"intermediate_size": 6144, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    keys=_EXPERT_KEYS | {"attention.sliding_window": when("use_sliding_window", integer("sliding_window"))},
    groups={"windows": None},
    blocks=STACKED_EXPERTS,
    gguf_limits=_ALL_SPARSE | {"architectures": lacks("cls.*"), "norm_topk_prob": implied("expert_weights_norm", True)},
)


class Qwen2(nn.Decoder):
    table = QWEN2
    head_norms = False
    attention_block = 1

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=False)
        self.windows = config.windows()
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        window, block = self.windows[layer], self.attention_block
        return nn.Attention(
            self.config, weights, layer, self.rope, window=window, block=block, head_norms=self.head_norms
        )


class Qwen3(Qwen2):
    table = QWEN3
    head_norms = True


class Qwen2Moe(Qwen2):
    table = QWEN2_MOE
    required: ClassVar[tuple[str, ...]] = ("output.weight", "*_shexp.weight")
    normalizes_experts = False

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        # Any layer among the experts may be dense, and no key says which.
        if "ffn_up.weight" in weights:
            return nn.MLP(self.config, weights, self.config.feed_forward_widths[layer])
        router = nn.Router(self.config, weights, normalize=self.normalizes_experts)
        return nn.Experts(self.config, weights, router=router)


class Qwen3Moe(Qwen2Moe):
    table = QWEN3_MOE
    required: ClassVar[tuple[str, ...]] = ()
    head_norms = True
    normalizes_experts = True
