"""GPT-2: learned positions, layer norms and a feed-forward network without a gate."""

from pyllm import nn
from pyllm.errors import ArgumentError
from pyllm.formats import (
    HuggingFaceTable,
    choice,
    flag,
    implied,
    integer,
    labels,
    lacks,
    number,
    scoring,
    size_of,
    transposed,
)

_ACTIVATIONS: dict[str, nn.Layer] = {"gelu": nn.ops.gelu, "gelu_erf": nn.ops.gelu_erf, "relu": nn.ops.relu}
_TANH_FORMS = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu")

GPT2 = HuggingFaceTable(
    architecture="gpt2",
    model_types={"gpt2": {}},
    defaults={"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
    | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    requires={"add_cross_attention": [False], "is_causal": [True]},
    keys={
        "vocab_size": integer("vocab_size"),
        "context_length": integer("max_position_embeddings", "n_positions"),
        "block_count": integer("num_hidden_layers", "n_layer"),
        "embedding_length": integer("hidden_size", "n_embd"),
        "activation": choice("activation_function", _TANH_FORMS | {"gelu": "gelu_erf", "relu": "relu"}),
        "attention.head_count": integer("num_attention_heads", "n_head"),
        "attention.layer_norm_epsilon": number("layer_norm_epsilon"),
        "classifier.output_labels": labels,
        "attention.scale_by_size": flag("scale_attn_weights"),
        "attention.scale_by_depth": flag("scale_attn_by_inverse_layer_idx"),
    },
    root="transformer.",
    block_names={"h": "blk"},
    ignored=("multiple_choice_head.*",),
    tensors={
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_f": "output_norm",
        "lm_head": "output",
        "score": scoring("cls.output"),
    },
    blocks={
        "ln_1": "attn_norm",
        "attn.c_attn": transposed("attn_qkv"),
        "attn.c_proj": transposed("attn_output"),
        "ln_2": "ffn_norm",
        "mlp.c_fc": transposed("ffn_up"),
        "mlp.c_proj": transposed("ffn_down"),
        # Early checkpoints hold the causal mask.
        "attn.bias": None,
        "attn.masked_bias": None,
    },
    gguf_limits={
        "architectures": lacks("cls.*"),
        "activation_function": implied("activation", "gelu"),
        "scale_attn_weights": implied("attention.scale_by_size", True),
        "scale_attn_by_inverse_layer_idx": implied("attention.scale_by_depth", False),
    },
    gguf_keys={"feed_forward_length": size_of("*.ffn_up.weight", 0)},
)


class Gpt2(nn.Decoder):
    table = GPT2
    required = ("blk.*.bias", "*_norm.bias")

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        rows = weights.shape("position_embd.weight")[0]
        if config.context_length > rows:
            raise config.keys.invalid("context_length", f"at most the {rows} rows of 'position_embd.weight'")
        if config.n_ctx > rows:
            raise ArgumentError(f"n_ctx={config.n_ctx} is more than the {rows} positions that this model has learned")
        self.positions = nn.Embedding(weights / "position_embd", rows, config.width)
        super().__init__(config, weights)

    def make_norm(self, weights: nn.Weights) -> nn.Layer:
        return nn.LayerNorm(weights, self.config.width, self.config.layer_norm_epsilon)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        scale = self.config.key_size**-0.5 if self.config.keys.flag("attention.scale_by_size", True) else 1
        depth = layer + 1 if self.config.keys.flag("attention.scale_by_depth", False) else 1
        return nn.Attention(self.config, weights, layer, rope=None, scale=scale / depth)

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        if (activation := _ACTIVATIONS.get(self.config.keys.string("activation", "gelu"))) is None:
            raise self.config.keys.invalid("activation", f"one of {', '.join(_ACTIVATIONS)}")
        # In GGUF files "feed_forward_length" is four times the width, whatever the matrices are.
        return nn.MLP(self.config, weights, weights.shape("ffn_up.weight")[0], activation=activation, gate=None)

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        return super().forward(x + self.positions(batch.positions), batch)
