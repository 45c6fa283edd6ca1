"""Mamba, FalconMamba and Mamba-2: each block is one selective state-space mixer."""

import math
from typing import Any

from pyllm import nn
from pyllm.formats import (
    HuggingFaceTable,
    Metadata,
    constant,
    flag,
    full_precision,
    has,
    implied,
    integer,
    lacks,
    negative_exp,
    number,
    provided,
    reshaped,
    squeezed,
)
from pyllm.nn import TOKENS, ops

_MAMBA2 = {"vocab_size": 32768, "hidden_size": 4096, "num_hidden_layers": 64, "state_size": 128, "n_groups": 8}


def _inner_size(config: Metadata) -> int:
    # FalconMamba was published with an "expand" that contradicts its size.
    return config.integer("intermediate_size", int(config.number("expand") * config.integer("hidden_size")))


def _step_rank(config: Metadata) -> int:
    is_automatic = config.get("time_step_rank", "auto") == "auto"
    return math.ceil(config.integer("hidden_size") / 16) if is_automatic else config.integer("time_step_rank")


def _step_limits(config: Metadata) -> dict[str, Any]:
    match config.get("time_step_limit", [0, math.inf]):
        case [int() | float() as least, math.inf | {"__float__": "Infinity"}]:
            return {"ssm.time_step_min": least or None}
        case [int() | float() as least, int() | float() as most] if 0 < most >= least:
            return {"ssm.time_step_min": least or None, "ssm.time_step_max": most}
    raise config.invalid("time_step_limit", "a lower and an upper limit")


MAMBA = HuggingFaceTable(
    architecture="mamba",
    model_types={"mamba": {}, "falcon_mamba": {"mixer_rms_eps": 1e-6}},
    defaults={"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 32, "tie_word_embeddings": True}
    | {"state_size": 16, "expand": 2, "conv_kernel": 4, "layer_norm_epsilon": 1e-5},
    requires={"hidden_act": ["silu", "swish"]},
    keys={
        "vocab_size": integer("vocab_size"),
        "context_length": constant(1 << 20),
        "block_count": integer("num_hidden_layers"),
        "embedding_length": integer("hidden_size"),
        "attention.layer_norm_rms_epsilon": number("layer_norm_epsilon"),
        "ssm.conv_kernel": integer("conv_kernel"),
        "ssm.inner_size": _inner_size,
        "ssm.state_size": integer("state_size"),
        "ssm.time_step_rank": _step_rank,
        "ssm.dt_b_c_rms": lambda config: config.string("model_type") == "falcon_mamba",
        "ssm.dt_b_c_rms_epsilon": number("mixer_rms_eps"),
    },
    required={"*.ssm_conv1d.bias": flag("use_conv_bias")}
    | dict.fromkeys(["*.ssm_in.bias", "*.ssm_out.bias"], flag("use_bias")),
    root=("model.", "backbone."),
    tensors={"embeddings": "token_embd", "embedding": "token_embd", "norm_f": "output_norm", "lm_head": "output"},
    blocks={
        "norm": "attn_norm",
        "mixer.in_proj": "ssm_in",
        "mixer.conv1d": squeezed("ssm_conv1d"),
        "mixer.x_proj": "ssm_x",
        "mixer.dt_proj": "ssm_dt",
        "mixer.A_log": negative_exp("ssm_a"),
        "mixer.D": "ssm_d",
        "mixer.out_proj": "ssm_out",
    },
    gguf_limits={
        "expand": implied("ssm.inner_size", lambda model: 2 * model.keys["embedding_length"]),
        # llama.cpp uses the norms' epsilon. The published FalconMamba has 1e-6, which differs too little to matter.
        "mixer_rms_eps": implied(
            "ssm.dt_b_c_rms_epsilon", lambda model: model.keys["attention.layer_norm_rms_epsilon"], 1e-6
        ),
        "use_bias": lacks("*.ssm_in.bias", "*.ssm_out.bias"),
        "use_conv_bias": has("*.ssm_conv1d.bias"),
    },
    gguf_keys={"feed_forward_length": 0, "attention.head_count": 0},
)

MAMBA2 = MAMBA.extend(
    "mamba2",
    model_types={"mamba2": _MAMBA2 | {"num_heads": 128, "head_dim": 64, "tie_word_embeddings": False}},
    groups={"step limits": _step_limits},
    keys={
        "ssm.inner_size": lambda config: config.integer("num_heads") * config.integer("head_dim"),
        "ssm.time_step_rank": integer("num_heads"),
        "ssm.group_count": integer("n_groups"),
        "ssm.dt_b_c_rms": None,
    },
    blocks={
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.A_log": negative_exp(reshaped("ssm_a", -1, 1)),
        "mixer.D": full_precision(reshaped("ssm_d", -1, 1)),
        "mixer.norm": full_precision(reshaped("ssm_norm", "ssm.group_count", -1)),
    },
    gguf_limits={
        "expand": None,
        "time_step_limit": provided(
            lambda model: not any(f"ssm.time_step_{end}" in model.keys for end in ("min", "max")), "unbounded steps"
        ),
    },
    # Some versions of llama.cpp size the input projection by this key, and the others ignore it.
    gguf_keys={"attention.head_count": lambda model: model.keys["ssm.time_step_rank"]},
)


class Mixer:
    """Each channel has a short state, whose elements fade at rates of their own."""

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.inner, self.size = config.count("ssm.inner_size"), config.count("ssm.state_size")
        self.rank = config.count("ssm.time_step_rank")
        self.normalizes = config.keys.flag("ssm.dt_b_c_rms", False)
        self.epsilon = config.not_negative("ssm.dt_b_c_rms_epsilon", config.rms_epsilon)
        self.input = nn.Linear(weights / "ssm_in", config.width, 2 * self.inner)
        self.convolution = nn.DepthwiseConvolution(weights / "ssm_conv1d", self.inner, config.count("ssm.conv_kernel"))
        self.selection = nn.Linear(weights / "ssm_x", self.inner, self.rank + 2 * self.size)
        self.step = nn.Linear(weights / "ssm_dt", self.rank, self.inner)
        self.rates = weights.transposed("ssm_a", self.inner, self.size)
        self.skip = weights.floats("ssm_d", self.inner)
        self.output = nn.Linear(weights / "ssm_out", self.inner, config.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        both = self.input(x)
        x, gate = ops.silu(self.convolution(both[:, : self.inner])), ops.silu(both[:, self.inner :])
        selected = self.selection(x)
        parts = selected[:, : self.rank], selected[:, self.rank : -self.size], selected[:, -self.size :]
        step, write, read = (ops.rms_norm(part, self.epsilon) if self.normalizes else part for part in parts)
        y = ops.ssm_scan(x, ops.softplus(self.step(step)), self.rates, write, read)
        return self.output((y + x * self.skip) * gate)


class HeadMixer:
    """Mamba-2's. A whole head's state fades at one rate, which makes it linear attention."""

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.inner, self.heads = config.count("ssm.inner_size"), config.count("ssm.time_step_rank")
        self.head_size = config.quotient(self.inner, "ssm.time_step_rank")
        self.groups = self.heads // config.quotient(self.heads, "ssm.group_count")
        self.least_step, self.most_step = (config.not_negative(f"ssm.time_step_{end}", 0) for end in ("min", "max"))
        self.epsilon = config.rms_epsilon
        channels = self.inner + 2 * self.groups * config.count("ssm.state_size")
        self.input = nn.Linear(weights / "ssm_in", config.width, self.inner + channels + self.heads)
        self.convolution = nn.DepthwiseConvolution(weights / "ssm_conv1d", channels, config.count("ssm.conv_kernel"))
        self.step_bias = weights.floats("ssm_dt.bias", self.heads)
        self.rates, self.skip = weights.floats("ssm_a", self.heads), weights.floats("ssm_d", self.heads, 1)
        self.norm_scale = weights.floats("ssm_norm.weight", self.groups, self.inner // self.groups)
        self.output = nn.Linear(weights / "ssm_out", self.inner, config.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        projected = self.input(x)
        mixed = ops.silu(self.convolution(projected[:, self.inner : -self.heads]))
        x = mixed[:, : self.inner].reshape(TOKENS, self.heads, self.head_size)
        selected = mixed[:, self.inner :].reshape(TOKENS, 2, self.groups, -1)
        write, read = selected[:, 0], selected[:, 1]
        step = ops.softplus(projected[:, -self.heads :] + self.step_bias)
        step = ops.maximum(step, self.least_step) if self.least_step else step
        step = ops.minimum(step, self.most_step) if self.most_step else step
        y = ops.linear_attention(read, write, x * step[..., None], ops.exp(step * self.rates)[..., None])
        gated = (y + x * self.skip).reshape(TOKENS, -1) * ops.silu(projected[:, : self.inner])
        normalized = ops.rms_norm(gated.reshape(TOKENS, self.groups, -1), self.epsilon) * self.norm_scale
        return self.output(normalized.reshape(TOKENS, -1))


class Mamba(nn.Decoder):
    table = MAMBA
    required = ("*.ssm_dt.bias", "*.ssm_conv1d.bias")

    def make_block(self, weights: nn.Weights, layer: int) -> nn.AnyBlock:
        branch = nn.Residual(self.make_norm(weights / "attn_norm"), self.make_mixer(weights, layer))
        return lambda x, narrow: narrow(branch(x, weights.name("attn_out")))

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return Mixer(self.config, weights)


class Mamba2(Mamba):
    table = MAMBA2

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return HeadMixer(self.config, weights)
