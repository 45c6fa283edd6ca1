"""Grok-1 and Grok-2: experts with GELU, a norm on both sides of each branch, and capped scores."""

from typing import Any

from pyllm import nn
from pyllm.formats import DECODER, Metadata, choice, full_precision, head_size, integer, number, provided


def _yarn_settings(config: Metadata) -> dict[str, Any]:
    """Grok-2 has these at the top level. Its GGUF files take the type "original" for YaRN, and so does this."""
    if not (kind := choice("rope_type", {"yarn": "yarn", "original": "yarn"})(config)):
        return {}
    return {
        "rope.scaling.type": kind,
        "rope.scaling.factor": config.number("scaling_factor"),
        "rope.scaling.original_context_length": config.integer("original_max_position_embeddings"),
        "rope.scaling.yarn_ext_factor": config.number("extrapolation_factor", None),
        "rope.scaling.yarn_attn_factor": config.number("attn_factor", None),
        "rope.scaling.yarn_beta_fast": config.number("beta_fast", 32.0),
        "rope.scaling.yarn_beta_slow": config.number("beta_slow", None),
    }


_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "output": "linear"}
_NORMS = {
    "pre_attn_norm": "attn_norm",
    "post_attn_norm": "attn_output_norm",
    "pre_moe_norm": "ffn_norm",
    "post_moe_norm": "post_ffw_norm",
}

GROK = DECODER.extend(
    "grok",
    # Grok-2 calls itself "git", which is also the name of an unrelated model.
    model_types={"grok": {}, "grok-1": {}, "git": {}},
    defaults={"rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2, "tie_word_embeddings": True},
    requires={
        "architectures": [["Grok1ForCausalLM"], ["Grok1ModelForCausalLM"], ["GrokForCausalLM"]],
        "hidden_act": ["gelu", "gelu_new", "gelu_pytorch_tanh"],
        "sliding_window_size": [-1],
        "rope_rotate_half_dims": [False],
        "attn_logit_softcapping_method": ["tanh"],
    },
    keys={
        "embedding_scale": number("embedding_multiplier_scale"),
        "logit_scale": number("output_multiplier_scale"),
        "attention.output_scale": lambda config: config.number("attn_output_multiplier", head_size(config) ** -0.5),
        "attn_logit_softcapping": number("attn_logit_softcapping", "max_attn_value"),
        "final_logit_softcapping": number("final_logit_softcapping"),
        "expert_feed_forward_length": integer("moe_intermediate_size", "intermediate_size"),
        # GGUF files record these two, though they have no effect.
        "router_logit_softcapping": number("router_logit_softcapping"),
        "attention.temperature_length": lambda config: max(config.integer("attn_temperature_len", 0), 0) or None,
    },
    groups={"yarn": _yarn_settings},
    split_axes={"*.experts.*.w[13].weight": 0, "*.experts.*.w2.weight": 1},
    root=("model.", "transformer."),
    block_names={"layers": "blk", "decoder_layer": "blk"},
    tensors={"in_out_embed": "token_embd", "rms_norm": "output_norm", "norm.scale": "output_norm.weight"},
    blocks={
        # Grok-2
        **_NORMS,
        "block_sparse_moe.gate": full_precision("ffn_gate_inp"),
        "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.*.w2": "ffn_down_exps",
        "block_sparse_moe.experts.*.w3": "ffn_up_exps",
        # Grok-1 with the model type "grok"
        **dict(zip(["rms_norm", "rms_norm_1", "rms_norm_2", "rms_norm_3"], _NORMS.values(), strict=True)),
        **{f"multi_head_attention.{name}": f"attn_{part}" for part, name in _PROJECTIONS.items()},
        "router": full_precision("ffn_gate_inp"),
        "moe.*.linear": "ffn_gate_exps",
        "moe.*.linear_1": "ffn_down_exps",
        "moe.*.linear_v": "ffn_up_exps",
        # Grok-1 with the model type "grok-1"
        **{f"{name}.scale": f"{target}.weight" for name, target in _NORMS.items()},
        **{f"attn.{part[0]}_proj": f"attn_{part}" for part in _PROJECTIONS},
        "moe_block.gate": full_precision("ffn_gate_inp"),
        "moe_block.experts.*.linear": "ffn_gate_exps",
        "moe_block.experts.*.linear_1": "ffn_down_exps",
        "moe_block.experts.*.linear_v": "ffn_up_exps",
    },
    gguf_limits={
        "attn_logit_softcapping": provided(lambda model: model.keys.get("attn_logit_softcapping") != 0, "a softcap")
    },
)


class Grok(nn.Decoder):
    table = GROK

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=False, fast_turns=8)
        # The defaults are Grok-1's values, which its early files lack.
        self.embedding_scale = config.positive("embedding_scale", 78.38367176906169)
        self.logit_scale = config.positive("logit_scale", 3**-0.5)
        self.score_scale = config.positive("attention.output_scale", 128**-0.5)
        self.softcap = config.not_negative("attn_logit_softcapping", 30)
        self.final_softcap = config.not_negative("final_logit_softcapping", 0)
        super().__init__(config, weights)

    def make_block(self, weights: nn.Weights, layer: int) -> nn.AnyBlock:
        def branch(before: str, body: nn.Layer, after: str) -> nn.Residual:
            return nn.Residual(self.make_norm(weights / before), body, self.make_norm(weights / after))

        attention = nn.Attention(self.config, weights, layer, self.rope, scale=self.score_scale, softcap=self.softcap)
        last_norm = "layer_output_norm" if "layer_output_norm.weight" in weights else "post_ffw_norm"
        return nn.Block(
            weights,
            branch("attn_norm", attention, "attn_output_norm"),
            branch("ffn_norm", self.make_feed_forward(weights, layer), last_norm),
        )

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        experts = nn.Experts(self.config, weights, activation=nn.ops.gelu)
        if "ffn_up.weight" not in weights:
            return experts
        dense = nn.MLP(self.config, weights, self.config.feed_forward_widths[layer], activation=nn.ops.gelu)
        return lambda x: (experts(x) + dense(x)) * 0.5**0.5

    def embed(self, tokens: nn.Tensor) -> nn.Tensor:
        return self.embedding(tokens) * self.embedding_scale

    def logits(self, hidden: nn.Tensor) -> nn.Tensor:
        return nn.softcap(super().logits(hidden) * self.logit_scale, self.final_softcap)
