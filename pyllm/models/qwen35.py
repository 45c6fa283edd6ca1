"""Qwen3.5, dense and with experts: gated delta-rule layers, with gated attention in every few."""

import numpy as np
from numpy.typing import NDArray

from pyllm import nn
from pyllm.formats import (
    DECODER,
    STACKED_EXPERTS,
    Metadata,
    Opened,
    constant,
    flag,
    full_precision,
    implied,
    integer,
    lacks,
    layers_of,
    negative_exp,
    plus_one,
    reordered,
    squeezed,
)
from pyllm.nn import TOKENS, ops

_DENSE = {"intermediate_size": 12288, "num_key_value_heads": 4}
_MOE = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256}
_MOE |= {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def _tiled(indices: NDArray[np.intp], keys: Metadata) -> NDArray[np.intp]:
    """Value heads come last. Those that share a key head are neighbours in transformers, and a round apart in GGUF."""
    key_heads, values = keys.integer("ssm.group_count"), indices[-keys.integer("ssm.inner_size") :]
    values[:] = values.reshape(key_heads, keys.integer("ssm.time_step_rank") // key_heads, -1).swapaxes(0, 1).ravel()
    return indices


def _full_interval(model: Opened) -> dict[str, int | None]:
    """Not every version of llama.cpp reads the list of recurrent layers, so a regular one becomes its interval."""
    if (listed := model.keys.array("attention.recurrent_layers", None)) is None:
        return {}
    interval = int(np.argmin([*listed, False])) + 1
    is_regular = np.array_equal(listed, np.arange(1, len(listed) + 1) % interval > 0)
    return {"full_attention_interval": interval, "attention.recurrent_layers": None} if is_regular else {}


def _sections(model: Opened) -> list[int]:
    """RoPE's pairs are dealt to an image's time, height and width, which text does not tell apart."""
    pairs = model.keys.integer("rope.dimension_count") // 2
    return [*(len(range(first, pairs, 3)) for first in range(3)), 0]


QWEN35 = DECODER.extend(
    "qwen35",
    model_types={"qwen3_5": _DENSE, "qwen3_5_text": _DENSE},
    defaults={"vocab_size": 248320, "max_position_embeddings": 32768, "num_attention_heads": 16, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "partial_rotary_factor": 0.25},
    requires={"attn_output_gate": [True], "output_gate_type": ["silu", "swish"], "mlp_only_layers": [[]]},
    keys={
        "attention.recurrent_layers": layers_of("linear_attention"),
        "full_attention_interval": integer("full_attention_interval"),
        "ssm.conv_kernel": integer("linear_conv_kernel_dim"),
        "ssm.group_count": integer("linear_num_key_heads"),
        "ssm.state_size": integer("linear_key_head_dim"),
        "ssm.time_step_rank": integer("linear_num_value_heads"),
        "ssm.inner_size": lambda config: (
            config.integer("linear_num_value_heads") * config.integer("linear_value_head_dim")
        ),
        "ssm.key_norm_epsilon": constant(1e-6),
    },
    required=dict.fromkeys(["*.attn_[qkv].bias", "*.attn_output.bias"], flag("attention_bias")),
    tensors={"norm": plus_one("output_norm")},
    blocks={
        "input_layernorm": plus_one("attn_norm"),
        "post_attention_layernorm": plus_one("post_attention_norm"),
        "self_attn.q_norm": plus_one("attn_q_norm"),
        "self_attn.k_norm": plus_one("attn_k_norm"),
        "linear_attn.in_proj_qkv": reordered("attn_qkv", _tiled),
        "linear_attn.in_proj_z": reordered("attn_gate", _tiled),
        "linear_attn.in_proj_a": reordered("ssm_alpha", _tiled),
        "linear_attn.in_proj_b": reordered("ssm_beta", _tiled),
        "linear_attn.conv1d": squeezed(reordered("ssm_conv1d", _tiled)),
        "linear_attn.A_log": reordered(negative_exp("ssm_a"), _tiled),
        "linear_attn.dt_bias": reordered("ssm_dt.bias", _tiled),
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": reordered("ssm_out", _tiled, axis=-1),
    },
    gguf_limits={
        "partial_rotary_factor": None,
        "attention_bias": lacks("*.attn_output.bias"),
        "linear_value_head_dim": implied(
            "ssm.inner_size", lambda model: model.keys["ssm.time_step_rank"] * model.keys["ssm.state_size"]
        ),
    },
    gguf_keys={"rope.dimension_sections": _sections},
    gguf_groups={"interval": _full_interval},
)

QWEN35_MOE = QWEN35.extend(
    "qwen35moe",
    model_types={"qwen3_5_moe": _MOE, "qwen3_5_moe_text": _MOE},
    keys={
        "feed_forward_length": None,
        "expert_feed_forward_length": integer("moe_intermediate_size"),
        "expert_shared_feed_forward_length": integer("shared_expert_intermediate_size"),
    },
    blocks=STACKED_EXPERTS
    | {f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
    | {"mlp.shared_expert_gate": full_precision("ffn_gate_inp_shexp")},
)


class GatedAttention:
    """Each head's query comes with a gate for its result."""

    def __init__(self, config: nn.Config, weights: nn.Weights, layer: int, rope: nn.Rope) -> None:
        self.name, self.rope, self.size = weights.name("attn"), rope, config.key_size
        queries, keys = config.heads[layer] * self.size, config.kv_heads[layer] * self.size
        self.inputs = nn.Projections(weights, config.width, "attn_qkv", attn_q=2 * queries, attn_k=keys, attn_v=keys)
        self.norms = [nn.RMSNorm(weights / f"attn_{part}_norm", self.size, config.rms_epsilon) for part in "qk"]
        self.output = nn.Linear(weights / "attn_output", queries, config.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        both, keys, values = (part.reshape(TOKENS, -1, self.size) for part in self.inputs(x))
        queries, keys = self.rope(self.norms[0](both[:, ::2])), self.rope(self.norms[1](keys))
        heads = nn.attend(self.name, queries, nn.remember(self.name, keys, values), scale=self.size**-0.5)
        return self.output((heads * ops.sigmoid(both[:, 1::2])).reshape(TOKENS, -1))


class GatedDelta:
    """Linear attention whose state fades, and in which a token replaces part of what its key recalls."""

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        width, inner = config.width, config.count("ssm.inner_size")
        self.heads, self.size = config.count("ssm.time_step_rank"), config.count("ssm.state_size")
        self.repeats = config.quotient(self.heads, "ssm.group_count")
        self.values_start = 2 * self.heads // self.repeats * self.size
        self.epsilon = config.not_negative("ssm.key_norm_epsilon", config.rms_epsilon)
        self.norm = nn.RMSNorm(weights / "ssm_norm", config.quotient(inner, "ssm.time_step_rank"), config.rms_epsilon)
        channels = self.values_start + inner
        self.inputs = nn.Projections(weights, width, "attn_qkv_gate", attn_qkv=channels, attn_gate=inner)
        self.controls = nn.Projections(weights, width, "ssm_beta_alpha", ssm_beta=self.heads, ssm_alpha=self.heads)
        self.convolution = nn.DepthwiseConvolution(weights / "ssm_conv1d", channels, config.count("ssm.conv_kernel"))
        self.step_bias, self.rates = weights.floats("ssm_dt.bias", self.heads), weights.floats("ssm_a", self.heads)
        self.output = nn.Linear(weights / "ssm_out", inner, width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        (mixed, gate), (rate, step) = self.inputs(x), self.controls(x)
        mixed = ops.silu(self.convolution(mixed))
        both = ops.rms_norm(mixed[:, : self.values_start].reshape(TOKENS, -1, self.size), self.epsilon / self.size)
        # One product gives keys a length of 1 and queries of 1/√size, and repeats them for each round of value heads.
        scales = np.repeat([1 / self.size, self.size**-0.5], self.repeats).reshape(2, self.repeats, 1)
        both = (both.reshape(TOKENS, 2, 1, -1) * scales).reshape(TOKENS, 2, self.heads, self.size)
        values = mixed[:, self.values_start :].reshape(TOKENS, self.heads, -1)
        decay = ops.exp(ops.softplus(step + self.step_bias) * self.rates)[..., None]
        heads = ops.linear_attention(both[:, 0], both[:, 1], values, decay, rate=ops.sigmoid(rate))
        return self.output(self.norm(heads).reshape(TOKENS, -1) * ops.silu(gate))


class Qwen35(nn.Decoder):
    table = QWEN35
    feed_forward_norm = "post_attention_norm"

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=False)
        self.listed = config.keys.per_layer("attention.recurrent_layers", config.stored_layers, None)
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        config = self.config
        is_recurrent = self.listed[layer] if self.listed else (layer + 1) % config.count("full_attention_interval", 4)
        return GatedDelta(config, weights) if is_recurrent else GatedAttention(config, weights, layer, self.rope)


class Qwen35Moe(Qwen35):
    table = QWEN35_MOE
    required = ("*_shexp.weight",)
