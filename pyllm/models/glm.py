"""GLM-4.5 and its successors with experts."""

from pyllm import nn
from pyllm.formats import DECODER, STACKED_EXPERTS, flag, integer, number

GLM4_MOE = DECODER.extend(
    "glm4moe",
    model_types={"glm4_moe": {}, "glm4v_moe": {"vocab_size": 151424, "max_position_embeddings": 65536}},
    defaults={"vocab_size": 151552, "max_position_embeddings": 131072, "num_hidden_layers": 46, "num_mtp_layers": 1}
    | {"num_attention_heads": 96, "num_key_value_heads": 8, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
    | {"intermediate_size": 10944, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
    | {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": True},
    keys={
        "attention.sliding_window": None,
        "attention.sliding_window_pattern": None,
        "leading_dense_block_count": integer("first_k_dense_replace"),
        "expert_count": integer("num_local_experts", "n_routed_experts"),
        "expert_feed_forward_length": integer("moe_intermediate_size"),
        "expert_shared_count": integer("n_shared_experts"),
        "expert_group_count": integer("n_group"),
        "expert_group_used_count": integer("topk_group"),
        "expert_weights_norm": flag("norm_topk_prob"),
        "expert_weights_scale": number("routed_scaling_factor"),
    },
    required={nn.QKV_BIASES: flag("attention_bias")},
    blocks=STACKED_EXPERTS
    | {f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
    | {
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    },
    gguf_limits={"partial_rotary_factor": None},
    gguf_keys={"expert_gating_func": 2},
)


class Glm4Moe(nn.Decoder):
    table = GLM4_MOE
    required = ("*.exp_probs_b.bias",)
    feed_forward_norm = "post_attention_norm"

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=False)
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        # GLM-4.5 has these norms and GLM-4.5-Air does not. No key tells them apart.
        head_norms = "attn_q_norm.weight" in weights or "attn_k_norm.weight" in weights
        return nn.Attention(self.config, weights, layer, self.rope, head_norms=head_norms)

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        if not self.has_experts(layer):
            return super().make_feed_forward(weights, layer)
        router = nn.Router(self.config, weights, normalize=False, sigmoid=True)
        return nn.Experts(self.config, weights, router=router)
