"""DeepSeek-V2, V3 and R1, and Kimi K2: latent attention and many small experts."""

import math
from typing import Any

from pyllm import nn
from pyllm.formats import (
    DECODER,
    STACKED_EXPERTS,
    Metadata,
    Opened,
    Rule,
    Target,
    choice,
    constant,
    flag,
    implied,
    integer,
    lacks,
    latent_rope_settings,
    number,
    provided,
    reshaped,
    split,
    transposed,
)
from pyllm.nn import TOKENS, ops

_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = {"vocab_size": 102400, "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}
_V2 |= {"first_k_dense_replace": 0}
_V3: dict[str, Any] = {"vocab_size": 129280, "max_position_embeddings": 4096, "num_hidden_layers": 61}
_V3 |= {"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128, "num_mtp_layers": 1}
_V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
_V3 |= {"scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.5, "num_experts_per_tok": 8}
_V3 |= {"topk_method": "noaux_tc", "n_group": 8, "topk_group": 4}


def _expert_groups(config: Metadata) -> dict[str, Any]:
    terms = choice("topk_method", {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2})(config)
    counts = {
        "expert_group_count": integer("n_group")(config),
        "expert_group_used_count": integer("topk_group")(config),
    }
    return counts | {"expert_group_terms": terms} if terms else {}


def _expansion(keys: Target, values: Target, value_size: int | str) -> Rule:
    """Parts the matrix that expands a latent: each head has rows for its key, then for its value."""
    return reshaped(split(keys, values, sizes=[-1, value_size]), "attention.head_count", -1, "attention.kv_lora_rank")


def _usual_group_terms(model: Opened) -> int:
    return 2 if model.keys.get("expert_gating_func") == 2 or model.find("*.exp_probs_b.bias") else 1


DEEPSEEK = DECODER.extend(
    "deepseek2",
    model_types={"deepseek_v2": _V2, "deepseek_v3": _V3, "kimi_k2": _V3},
    defaults=_LATENT | {"q_lora_rank": 1536},
    requires={"moe_layer_freq": [1]},
    groups={"rope": latent_rope_settings, "expert groups": _expert_groups},
    keys={
        "attention.head_count_kv": constant(1),
        "attention.q_lora_rank": integer("q_lora_rank"),
        "attention.kv_lora_rank": integer("kv_lora_rank"),
        "attention.key_length": lambda config: config.integer("kv_lora_rank") + config.integer("qk_rope_head_dim"),
        "attention.value_length": integer("kv_lora_rank"),
        "attention.key_length_mla": lambda config: sum(config.integer(f"qk_{p}_head_dim") for p in ("nope", "rope")),
        "attention.value_length_mla": integer("v_head_dim"),
        "attention.latent_norm_epsilon": constant(1e-6),
        "rope.interleaved": flag("rope_interleave"),
        "leading_dense_block_count": integer("first_k_dense_replace"),
        "expert_count": integer("n_routed_experts"),
        "expert_shared_count": integer("n_shared_experts"),
        "expert_feed_forward_length": integer("moe_intermediate_size"),
        "expert_gating_func": choice("scoring_func", {"softmax": 1, "sigmoid": 2}),
        "expert_weights_norm": flag("norm_topk_prob"),
        "expert_weights_scale": number("routed_scaling_factor"),
    },
    required={"*.exp_probs_b.bias": lambda config: config.get("topk_method") == "noaux_tc"}
    | {f"*.attn_{part}.bias": flag("attention_bias") for part in ("q_a", "kv_a_mqa", "output")},
    blocks={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": _expansion(transposed("attn_k_b"), "attn_v_b", "attention.value_length_mla"),
        **STACKED_EXPERTS,
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    },
    gguf_limits={
        "partial_rotary_factor": None,
        "mscale": implied("rope.scaling.attn_factor", 1),
        "rope_interleave": implied("rope.interleaved", True),
        "topk_method": implied("expert_group_terms", _usual_group_terms),
        "attention_bias": lacks("*.attn_*.bias"),
        "n_shared_experts": provided(
            lambda model: model.find("*_shexp.weight") or not model.find("*_exps.weight"), "shared experts"
        ),
        # llama.cpp knows the lite models by their depth.
        "q_lora_rank": provided(
            lambda model: model.keys["block_count"] not in (26, 27) or model.find("*.attn_q.weight"),
            "uncompressed queries if it has 26 or 27 layers",
        ),
    },
    gguf_keys={"attention.q_lora_rank": 0, "expert_shared_count": 0},
)


class LatentAttention:
    """All heads attend to one short latent for each token, and to one rotated key. Nothing else is cached.

    The matrices that would expand a latent to a head's key and value are applied to its query and its result instead.
    Only for a long prompt, and where the bits may differ, is it faster to expand the latents after all.
    """

    def __init__(self, config: nn.Config, weights: nn.Weights, layer: int, rope: nn.Rope, magnitude: float) -> None:
        self.name, self.rope = weights.name("attn"), rope
        suffix = "_mla" if "attention.key_length_mla" in config.keys else ""
        key_size, value_size = (config.head_size(f"attention.{part}_length{suffix}") for part in ("key", "value"))
        self.heads, self.rank = config.heads[layer], config.count("attention.kv_lora_rank")
        self.unrotated = key_size - config.count("rope.dimension_count", most=key_size - 1)
        self.scale = magnitude**2 / math.sqrt(key_size)
        epsilon = config.not_negative("attention.latent_norm_epsilon", config.rms_epsilon)

        self.query_steps: list[nn.Layer]
        if "attn_q.weight" in weights:
            self.query_steps = [nn.Linear(weights / "attn_q", config.width, self.heads * key_size)]
        else:
            query_rank = config.count("attention.q_lora_rank")
            self.query_steps = [
                nn.Linear(weights / "attn_q_a", config.width, query_rank),
                nn.RMSNorm(weights / "attn_q_a_norm", query_rank, epsilon),
                nn.Linear(weights / "attn_q_b", query_rank, self.heads * key_size),
            ]
        self.compress = nn.Linear(weights / "attn_kv_a_mqa", config.width, self.rank + rope.size)
        self.norm = nn.RMSNorm(weights / "attn_kv_a_norm", self.rank, epsilon)
        if "attn_kv_b.weight" in weights:
            self.part_expansion(config, weights, value_size)
        self.to_latent = nn.Linear(weights / "attn_k_b", self.unrotated, self.rank, heads=self.heads)
        self.to_value = nn.Linear(weights / "attn_v_b", self.rank, value_size, heads=self.heads)
        self.expands = config.inexact and not any(each.scale or each.bias for each in (self.to_latent, self.to_value))
        self.output = nn.Linear(weights / "attn_output", self.heads * value_size, config.width)

    def part_expansion(self, config: nn.Config, weights: nn.Weights, value_size: int) -> None:
        """Older files hold both expansions as one matrix."""
        both = weights.stored("attn_kv_b.weight", self.heads * (self.unrotated + value_size), self.rank)
        keys, values = _expansion("keys", "values", value_size)(both, config.keys).values()
        weights.add("attn_k_b.weight", nn.transposed_stack(keys))
        weights.add("attn_v_b.weight", values)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        compressed = self.compress(x)[:, None]
        keys = ops.concat(self.norm(compressed[..., : self.rank]), self.rope(compressed[..., self.rank :]), -1)
        for step in self.query_steps:
            x = step(x)
        x = x.reshape(TOKENS, self.heads, -1)
        memory = nn.remember(self.name, keys, value_size=self.rank)
        plain, rotated = x[..., : self.unrotated], self.rope(x[..., self.unrotated :])
        if self.expands:
            matrices = self.to_latent.matrix, self.to_value.matrix
            heads = ops.attend_expanded(ops.concat(plain, rotated, -1), memory, *matrices, scale=self.scale)
        else:
            queries = ops.concat(self.to_latent(plain), rotated, -1)
            heads = self.to_value(nn.attend(self.name, queries, memory, scale=self.scale))
        return self.output(heads.reshape(TOKENS, -1)).named(f"{self.name}_out")


class DeepSeek(nn.Decoder):
    table = DEEPSEEK
    has_inexact_path = True

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        if config.keys.number("attention.temperature_scale", 0):
            raise config.keys.invalid("attention.temperature_scale", "0, since it is not supported in this family")
        multiplier = config.not_negative("rope.scaling.yarn_log_multiplier", 0)
        interleaved, size = config.keys.flag("rope.interleaved", True), config.head_size("rope.dimension_count")
        self.rope = nn.Rope(config, weights, interleaved=interleaved, head_size=size, magnified=not multiplier)
        self.magnitude = 1 + (multiplier or 0.1) * math.log(self.rope.yarn_factor)
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return LatentAttention(self.config, weights, layer, self.rope, self.magnitude)

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        if not self.has_experts(layer):
            return super().make_feed_forward(weights, layer)
        config = self.config
        # Early files of GLM-4.7-Flash do not say that it uses the sigmoid.
        is_glm = config.layers in (47, 48) and config.vocabulary_size == 154880
        # V2 scores a group by its best expert. V3 took the best two when it brought in the sigmoid and the bias.
        is_v3 = config.keys.integer("expert_gating_func", 0) == 2 or is_glm or "exp_probs_b.bias" in weights
        terms = config.count("expert_group_terms", 2 if is_v3 else 1)
        router = nn.Router(config, weights, normalize=False, sigmoid=is_glm, group_terms=terms)
        return nn.Experts(config, weights, router=router)
