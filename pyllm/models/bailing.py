"""BailingMoeV2, which the Ling and Ring 2.0 models are."""

from pyllm import nn
from pyllm.errors import UnsupportedError
from pyllm.formats import (
    DECODER,
    STACKED_EXPERTS,
    Metadata,
    Opened,
    choice,
    flag,
    has,
    heads_fill_width,
    implied,
    integer,
    lacks,
    number,
    own_output,
)


def _refuse_first_version(config: Metadata) -> dict[str, None]:
    """It has the same "model_type"."""
    if "BailingMoeForCausalLM" in config.strings("architectures", []):
        raise UnsupportedError("config.json's 'architectures' names BailingMoe; only BailingMoeV2 is supported")
    return {}


def _shared_width(model: Opened) -> int | None:
    """That of one shared expert."""
    shared = model.find("*.ffn_up_shexp.weight")
    return shared.shape[0] // max(model.keys.integer("expert_shared_count", 1), 1) if shared else None


BAILING_MOE2 = DECODER.extend(
    "bailingmoe2",
    model_types={"bailing_moe": {}, "bailing_moe_v2": {}},
    defaults={"partial_rotary_factor": 0.5, "use_qk_norm": True, "score_function": "sigmoid", "norm_topk_prob": True},
    requires={"norm_head": [False], "use_sliding_window": [False]},
    groups={"version": _refuse_first_version},
    keys={
        "attention.sliding_window": None,
        "attention.sliding_window_pattern": None,
        "attention.qk_norm": flag("use_qk_norm"),
        "leading_dense_block_count": integer("first_k_dense_replace"),
        "expert_feed_forward_length": integer("moe_intermediate_size"),
        "expert_shared_count": integer("num_shared_experts"),
        "expert_gating_func": choice("score_function", {"softmax": 1, "sigmoid": 2}),
        "expert_group_count": integer("n_group"),
        "expert_group_used_count": integer("topk_group"),
        "expert_weights_norm": flag("norm_topk_prob"),
        "expert_weights_scale": number("routed_scaling_factor"),
    },
    required={"*.exp_probs_b.bias": flag("moe_router_enable_expert_bias"), nn.QKV_BIASES: flag("use_qkv_bias")},
    tensors={"word_embeddings": "token_embd"},
    blocks=STACKED_EXPERTS
    | {f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
    | {
        "attention.query_key_value": "attn_qkv",
        "attention.query_layernorm": "attn_q_norm",
        "attention.key_layernorm": "attn_k_norm",
        "attention.dense": "attn_output",
        "mlp.gate.expert_bias": "exp_probs_b.bias",
    },
    gguf_limits={
        "partial_rotary_factor": None,
        "head_dim": heads_fill_width,
        "use_qk_norm": implied("attention.qk_norm", True),
        "use_qkv_bias": lacks("*.attn_qkv.bias"),
        "use_bias": lacks("*.attn_output.bias"),
        "num_shared_experts": has("*_shexp.weight"),
    },
    gguf_keys={"expert_shared_count": 1, "expert_shared_feed_forward_length": _shared_width},
    gguf_groups={"output": own_output},
)


class BailingMoe2(nn.Decoder):
    table = BAILING_MOE2
    required = ("output.weight",)
    attention_block = 1

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=False)
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        head_norms = self.config.keys.flag("attention.qk_norm", True)
        return nn.Attention(self.config, weights, layer, self.rope, block=self.attention_block, head_norms=head_norms)

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        if not self.has_experts(layer):
            return super().make_feed_forward(weights, layer)
        self.config.count("expert_gating_func")  # Both kinds are in use, so neither is a safe default.
        return nn.Experts(self.config, weights, router=nn.Router(self.config, weights, normalize=False))
