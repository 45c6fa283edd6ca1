"""Gemma 2, Gemma 3 and EmbeddingGemma: each branch is normalised on both sides, and most layers have a window."""

from collections.abc import Callable

from pyllm import nn
from pyllm.formats import (
    DECODER,
    Metadata,
    Opened,
    PeriodicWindows,
    flag,
    implied,
    is_tied,
    lacks,
    layered_rope_settings,
    plus_one,
    provided,
    size_of,
)


def _score_scale(config: Metadata) -> float:
    if (scalar := config.number("query_pre_attn_scalar")) <= 0:
        raise config.invalid("query_pre_attn_scalar", "positive")
    return float(scalar**-0.5)


def _usual_scale(layers_of_27b: int) -> Callable[[Opened], float]:
    return lambda model: _default_scale(nn.Config(model.keys, 1), layers_of_27b)


_ALTERNATE, _EVERY_SIXTH = PeriodicWindows(2), PeriodicWindows(6, is_optional=True)

NORMS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}

# What all generations share. A softcap that is off is written as 0, since a missing key would mean the default.
GEMMA = DECODER.extend(
    "",
    model_types={},
    defaults={"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "tie_word_embeddings": True}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072},
    requires={"hidden_act": None, "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"]},
    keys={"final_logit_softcapping": lambda config: config.number("final_logit_softcapping", 0.0)},
    required=dict.fromkeys([nn.QKV_BIASES, "*.attn_output.bias"], flag("attention_bias")),
    gguf_limits={"attention_bias": lacks("*.attn_output.bias")},
)

GEMMA2 = GEMMA.extend(
    "gemma2",
    model_types={
        "gemma2": {"vocab_size": 256000, "max_position_embeddings": 8192}
        | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    },
    defaults={"query_pre_attn_scalar": 256, "sliding_window": 4096},
    requires={"use_bidirectional_attention": [False]},
    keys={
        "attention.scale": _score_scale,
        "attn_logit_softcapping": lambda config: config.number("attn_logit_softcapping", 0.0),
    },
    tensors={"norm": plus_one("output_norm")},
    blocks={name: plus_one(target) for name, target in NORMS.items()},
    gguf_limits={
        "query_pre_attn_scalar": implied("attention.scale", _usual_scale(46)),
        "layer_types": _ALTERNATE.limit,
        "attn_logit_softcapping": provided(lambda model: model.keys["attn_logit_softcapping"], "a softcap"),
        "final_logit_softcapping": provided(lambda model: model.keys["final_logit_softcapping"], "a softcap"),
        "tie_word_embeddings": provided(is_tied, "its output tied to its embedding"),
    },
    gguf_groups={"windows": _ALTERNATE.keys, "output": lambda model: {"output.weight": None}},
)

GEMMA3 = GEMMA2.extend(
    "gemma3",
    model_types={"gemma3_text": {}, "gemma3": {}},
    defaults={"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    requires={"use_bidirectional_attention": None},
    keys={
        "attn_logit_softcapping": None,
        "attention.causal": lambda config: False if config.flag("use_bidirectional_attention", False) else None,
    },
    groups={"rope": layered_rope_settings},
    gguf_limits={
        "query_pre_attn_scalar": implied("attention.scale", _usual_scale(62)),
        "layer_types": _EVERY_SIXTH.limit,
        **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "tie_word_embeddings"]),
    },
    gguf_groups={"windows": _EVERY_SIXTH.keys, "output": None},
    gguf_variants={"gemma-embedding": lambda model: not model.keys.flag("attention.causal", True)},
)


def _has_plain_projections(model: Opened) -> bool:
    activations = {model.keys.get(f"dense_{number}_activation", "identity") for number in (2, 3)}
    first, second, width = model.find("dense_2.weight"), model.find("dense_3.weight"), model.keys["embedding_length"]
    returns = not first or (second or first).shape[0] == width
    return activations == {"identity"} and returns and not model.find("dense_?.bias")


EMBEDDING_GEMMA = GEMMA3.extend(
    "gemma-embedding",
    model_types={},
    gguf_limits={
        "layer_types": PeriodicWindows(6).limit,
        "Dense": provided(
            _has_plain_projections,
            "projections that have no bias or activation, and end at the model's width; dense=False (--no-dense) "
            "leaves them out",
        ),
    },
    gguf_keys={
        f"dense_{number}_feat_{side}": size_of(f"dense_{number}.weight", axis)
        for number in (2, 3)
        for axis, side in enumerate(["out", "in"])
    },
)


class Gemma(nn.Decoder):
    """What all generations share."""

    final_softcap = 0.0

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.final_softcap = config.not_negative("final_logit_softcapping", self.final_softcap)
        super().__init__(config, weights)

    def make_block(self, weights: nn.Weights, layer: int) -> nn.AnyBlock:
        attention = self.make_branch(weights, "attn_norm", self.make_mixer(weights, layer), "post_attention_norm")
        return nn.Block(weights, attention, self.make_feed_forward_branch(weights, layer))

    def make_feed_forward_branch(self, weights: nn.Weights, layer: int) -> nn.Residual:
        return self.make_branch(weights, "ffn_norm", self.make_feed_forward(weights, layer), "post_ffw_norm")

    def make_branch(self, weights: nn.Weights, before: str, body: nn.Layer, after: str) -> nn.Residual:
        return nn.Residual(self.make_norm(weights / before), body, self.make_norm(weights / after))

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.MLP(self.config, weights, self.config.feed_forward_widths[layer], activation=nn.ops.gelu)

    def embed(self, tokens: nn.Tensor) -> nn.Tensor:
        return self.embedding(tokens) * float(self.config.width**0.5)

    def logits(self, hidden: nn.Tensor) -> nn.Tensor:
        return nn.softcap(super().logits(hidden), self.final_softcap)


def _default_scale(config: nn.Config, layers_of_27b: int) -> float:
    """Converters drop this setting. It departs from the usual one only in the 27B models, which their depth betrays."""
    size = config.width / config.heads[0] if config.layers == layers_of_27b else config.key_size
    return float(size**-0.5)


class Gemma2(Gemma):
    table = GEMMA2
    final_softcap = 30.0

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = self.sliding_rope = nn.Rope(config, weights, interleaved=False)
        if base := config.positive("rope.freq_base_swa", 0):
            self.sliding_rope = nn.Rope(config, weights, interleaved=False, sliding_base=base)
        self.windows = config.windows(4096, period=2)
        self.scale = config.positive("attention.scale", _default_scale(config, layers_of_27b=46))
        self.softcap = config.not_negative("attn_logit_softcapping", 50)
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        window = self.windows[layer]
        rope = self.sliding_rope if window else self.rope
        return nn.Attention(self.config, weights, layer, rope, scale=self.scale, window=window, softcap=self.softcap)


class Gemma3(Gemma):
    table = GEMMA3
    may_see_ahead = True
    causal = True

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.has_output = self.causal = config.keys.flag("attention.causal", self.causal)
        self.rope = nn.Rope(config, weights, interleaved=False)
        self.sliding_rope = nn.Rope(config, weights, interleaved=False, sliding_base=10000, scaled=False)
        self.windows = config.windows(period=6)
        self.scale = config.positive("attention.scale", _default_scale(config, layers_of_27b=62))
        super().__init__(config, weights)
        if not self.causal:
            (weights / "output").ignore()

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        window, block = self.windows[layer], 1 if self.causal else nn.WHOLE_SEQUENCE
        rope = self.sliding_rope if window else self.rope
        if window and not self.causal:
            window = window // 2 + 1  # Half of it lies on each side.
        return nn.Attention(
            self.config, weights, layer, rope, scale=self.scale, window=window, block=block, head_norms=True
        )


class EmbeddingGemma(Gemma3):
    """Only GGUF has a name for it. Its folder is one of Gemma 3, with "use_bidirectional_attention"."""

    table = EMBEDDING_GEMMA
    causal = False
