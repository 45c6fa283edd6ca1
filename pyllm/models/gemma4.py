"""Gemma 4, dense and with experts. Its layers can share keys and values, and have an embedding of their own."""

from typing import Any

import numpy as np

from pyllm import nn
from pyllm.formats import (
    Metadata,
    Opened,
    StoredTensor,
    constant,
    full_precision,
    head_size,
    integer,
    lacks,
    layered_rope_settings,
    layers_of,
    of_full_layers,
    provided,
    size_of,
    when,
)
from pyllm.models.gemma import GEMMA, NORMS, Gemma


def _layer_settings(config: Metadata) -> dict[str, Any]:
    """The sizes in which layers differ: by whether they slide, and by whether they share keys and values."""
    layers = config.integer("num_hidden_layers")
    widths = np.array(config.per_layer("intermediate_size", layers))
    if config.flag("use_double_wide_mlp", False):
        widths[layers - config.integer("num_kv_shared_layers", 0) :] *= 2

    slides = layers_of("sliding_attention")(config)
    if slides is None:
        slides = np.arange(1, layers + 1) % 6 > 0
    if len(slides) != layers:
        raise config.invalid("layer_types", f"a list of {layers} kinds")
    slides[-1:] = False  # transformers insists on this.
    full_size = of_full_layers("head_dim", "global_head_dim")(config)
    older_key = "num_global_key_value_heads" if config.flag("attention_k_eq_v", False) else "num_key_value_heads"
    full_heads = of_full_layers("num_key_value_heads", older_key)(config)
    return {
        "feed_forward_length": widths,
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": np.where(slides, config.integer("num_key_value_heads"), full_heads),
        "attention.key_length": full_size,
        "attention.value_length": full_size,
    }


def _shares_last_two(model: Opened) -> bool:
    if not (shared := model.keys.integer("attention.shared_kv_layers", 0)):
        return True
    return list(model.keys["attention.sliding_window_pattern"][:-shared][-2:]) == [True, False]


def _rope_divisors(model: Opened) -> dict[str, Any]:
    ones = StoredTensor.from_floats("rope_freqs.weight", np.ones(model.keys["attention.key_length"] // 2))
    return {ones.name: model.find(ones.name) or ones}


_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}

GEMMA4 = GEMMA.extend(
    "gemma4",
    model_types={"gemma4_text": {}, "gemma4": {}, "gemma4_unified_text": _UNIFIED, "gemma4_unified": _UNIFIED},
    defaults={"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512}
    | {"hidden_size_per_layer_input": 256, "rope_parameters": _ROPE},
    requires={"use_bidirectional_attention": ["vision"]},
    keys={
        "attention.key_length_swa": head_size,
        "attention.value_length_swa": head_size,
        "attention.shared_kv_layers": integer("num_kv_shared_layers"),
        "attention.values_from_keys": lambda config: config.flag("attention_k_eq_v", False),
        "embedding_length_per_layer_input": integer("hidden_size_per_layer_input"),
        "expert_count": when("enable_moe_block", integer("num_experts")),
        "expert_used_count": when("enable_moe_block", integer("top_k_experts")),
        "expert_feed_forward_length": integer("moe_intermediate_size", "expert_intermediate_size"),
    },
    groups={"rope": layered_rope_settings, "layers": _layer_settings},
    required={"rope_freqs.weight": constant(False)}
    | dict.fromkeys(["*.layer_output_scale.weight", "*.ffn_down_exps.scale"], constant(True)),
    tensors={
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    },
    blocks=NORMS
    | {
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": full_precision("ffn_gate_inp"),
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    },
    gguf_limits={
        "rope_scaling": lacks("rope_factors_*"),
        "num_kv_shared_layers": provided(_shares_last_two, "a sliding and then a full layer before those that share"),
        "vocab_size_per_layer_input": provided(
            lambda model: size_of("per_layer_token_embd.weight", 0)(model) in (None, model.keys["vocab_size"]),
            "as many rows in both embeddings",
        ),
    },
    gguf_groups={"rope": _rope_divisors},
)


class _Attention:
    """Attention with unscaled scores and normalised values. With a `source`, it reads what that layer remembered."""

    memory: nn.Tensor

    def __init__(
        self,
        config: nn.Config,
        weights: nn.Weights,
        layer: int,
        rope: nn.Rope,
        window: int,
        source: "_Attention | None",
    ) -> None:
        self.name, self.epsilon = weights.name("attn"), config.rms_epsilon
        self.rope, self.window, self.source = rope, window, source
        self.size = _head_size(config, sliding=window > 0)
        queries, keys = config.heads[layer] * self.size, config.kv_heads[layer] * self.size

        sizes = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        if "attn_qkv.weight" not in weights:
            if source:
                sizes = {"attn_q": queries}
            elif "attn_v.weight" not in weights and config.keys.flag("attention.values_from_keys", True):
                del sizes["attn_v"]
        self.inputs = nn.Projections(weights, config.width, "attn_qkv", **sizes)
        self.query_norm = nn.RMSNorm(weights / "attn_q_norm", self.size, self.epsilon)
        if source:
            for part in ("attn_k", "attn_v", "attn_k_norm"):  # The published models have these all the same.
                (weights / part).ignore()
        else:
            self.key_norm = nn.RMSNorm(weights / "attn_k_norm", self.size, self.epsilon)
        self.output = nn.Linear(weights / "attn_output", queries, config.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        parts = [part.reshape(nn.TOKENS, -1, self.size) for part in self.inputs(x)]
        if not self.source:
            keys, values = self.rope(self.key_norm(parts[1])), nn.ops.rms_norm(parts[-1], self.epsilon)
            self.memory = nn.remember(self.name, keys, values, window=self.window)
        heads = nn.attend(self.name, self.rope(self.query_norm(parts[0])), (self.source or self).memory, scale=1)
        return self.output(heads.reshape(nn.TOKENS, -1))


def _head_size(config: nn.Config, *, sliding: bool) -> int:
    suffix = "_swa" if sliding else ""
    size = config.head_size(f"attention.key_length{suffix}", config.key_size)
    if config.head_size(key := f"attention.value_length{suffix}", size) != size:
        raise config.keys.invalid(key, f"the keys' size of {size}")
    return size


class _LayerInputs:
    """A short embedding of each token for each layer, mixed from a table and from the main embedding."""

    values: nn.Tensor

    def __init__(self, config: nn.Config, weights: nn.Weights, size: int) -> None:
        self.size, self.width = size, config.width
        # Converters trim the padding of the main table only.
        rows = max(config.vocabulary_size, weights.shape("per_layer_token_embd.weight")[0])
        self.table = nn.Embedding(weights / "per_layer_token_embd", rows, config.layers * size)
        self.projection = nn.Linear(weights / "per_layer_model_proj", config.width, config.layers * size)
        self.norm = nn.RMSNorm(weights / "per_layer_proj_norm", size, config.rms_epsilon)

    def prepare(self, x: nn.Tensor, tokens: nn.Tensor) -> None:
        looked_up = self.table(tokens).reshape(nn.TOKENS, -1, self.size) * self.size**0.5
        projected = self.norm(self.projection(x).reshape(nn.TOKENS, -1, self.size) * self.width**-0.5)
        self.values = (looked_up + projected) * 0.5**0.5


class Gemma4(Gemma):
    table = GEMMA4
    required = ("rope_freqs.weight",)
    final_softcap = 30.0

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.windows = config.windows(config.count("attention.sliding_window"), period=6)
        self.rope = nn.Rope(config, weights, interleaved=False)
        self.sliding_rope = nn.Rope(
            config,
            weights,
            interleaved=False,
            head_size=_head_size(config, sliding=True),
            sliding_base=10000,
            scaled=False,
        )
        self.first_shared = config.layers - config.count("attention.shared_kv_layers", 0, least=0, most=config.layers)
        if not set(self.windows) <= set(self.windows[: self.first_shared]):
            raise config.keys.invalid("attention.shared_kv_layers", "few enough to leave a layer of each kind")
        self.sources: dict[int, _Attention] = {}
        """For each window, the last layer that has keys and values of its own."""
        size = config.count("embedding_length_per_layer_input", 0, least=0)
        self.inputs = _LayerInputs(config, weights, size) if size else None
        super().__init__(config, weights)

    def make_block(self, weights: nn.Weights, layer: int) -> nn.AnyBlock:
        main = super().make_block(weights, layer)
        scale = weights.optional("layer_output_scale.weight", 1)
        if inputs := self.inputs:
            gate = nn.Linear(weights / "inp_gate", self.config.width, inputs.size)
            projection = nn.Linear(weights / "proj", inputs.size, self.config.width)
            norm = self.make_norm(weights / "post_norm")

        def block(x: nn.Tensor, narrow: nn.Layer) -> nn.Tensor:
            x = main(x, narrow)
            if inputs:
                x = x + norm(projection(nn.ops.gelu(gate(x)) * narrow(inputs.values[:, layer])))
            return x * scale if scale else x

        return block

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        window = self.windows[layer]
        source = self.sources[window] if layer >= self.first_shared else None
        attention = _Attention(self.config, weights, layer, self.sliding_rope if window else self.rope, window, source)
        self.sources[window] = source or attention
        return attention

    def make_feed_forward_branch(self, weights: nn.Weights, layer: int) -> nn.Residual:
        if "ffn_gate_inp.weight" not in weights and "ffn_down_exps.weight" not in weights:
            return super().make_feed_forward_branch(weights, layer)
        config = self.config
        dense = self.make_feed_forward(weights, layer)
        experts = nn.Experts(config, weights, activation=nn.ops.gelu)
        router_scale = weights.floats("ffn_gate_inp.scale", config.width)
        before_dense, after_dense, before_experts, after_experts, after_both = (
            self.make_norm(weights / name)
            for name in ("ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2", "post_ffw_norm")
        )

        def both(x: nn.Tensor) -> nn.Tensor:
            routed_by = nn.ops.rms_norm(x, config.rms_epsilon) * router_scale * config.width**-0.5
            return after_dense(dense(before_dense(x))) + after_experts(experts(before_experts(x), routed_by))

        return nn.Residual(lambda x: x, both, after_both)

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        if self.inputs:
            self.inputs.prepare(x, batch.tokens)
        return super().forward(x, batch)
