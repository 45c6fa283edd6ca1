"""T5, Flan-T5, mT5 and UMT5, and their encoders alone."""

from typing import Any

import numpy as np

from pyllm import nn
from pyllm.formats import HuggingFaceTable, Metadata, choice, flag, implied, integer, number
from pyllm.nn import ops

_ACTIVATIONS = {"relu": ops.relu, "gelu_new": ops.gelu, "gelu": ops.gelu_erf, "silu": ops.silu}


def _activation(config: Metadata) -> Any:
    names = {name: name for name in _ACTIVATIONS} | {"gelu_pytorch_tanh": "gelu_new", "swish": "silu"}
    kinds = names | {f"gated-{name}": value for name, value in names.items()} | {"gated-gelu": "gelu_new"}
    return choice("dense_act_fn", names)(config) or choice("feed_forward_proj", kinds)(config)


def _attention_names(source: str, target: str) -> dict[str, str]:
    parts = {"q": "q", "k": "k", "v": "v", "o": "o", "relative_attention_bias": "rel_b"}
    return {f"{source}.{old}": f"{target}_{new}" for old, new in parts.items()}


def _feed_forward_names(source: str) -> dict[str, str]:
    parts = {"wi": "ffn_up", "wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}
    return {f"{source}.layer_norm": "ffn_norm"} | {f"{source}.DenseReluDense.{old}": new for old, new in parts.items()}


_MULTILINGUAL = {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}

T5_TABLE = HuggingFaceTable(
    architecture="t5",
    model_types={"t5": {}, "mt5": _MULTILINGUAL | {"scale_decoder_outputs": False}, "umt5": _MULTILINGUAL},
    defaults={
        "vocab_size": 32128,
        "n_positions": 512,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "layer_norm_epsilon": 1e-6,
        "relative_attention_num_buckets": 32,
        "tie_word_embeddings": True,
    },
    keys={
        "vocab_size": integer("vocab_size"),
        "context_length": integer("n_positions"),
        "block_count": integer("num_layers"),
        "decoder_block_count": integer("num_decoder_layers"),
        "embedding_length": integer("d_model"),
        "feed_forward_length": integer("d_ff"),
        "attention.head_count": integer("num_heads"),
        "attention.key_length": integer("d_kv"),
        "attention.value_length": integer("d_kv"),
        "attention.layer_norm_rms_epsilon": number("layer_norm_epsilon"),
        "attention.relative_buckets_count": integer("relative_attention_num_buckets"),
        "decoder_start_token_id": integer("decoder_start_token_id", "pad_token_id"),
        # llama.cpp's files lack these three.
        "attention.relative_max_distance": integer("relative_attention_max_distance"),
        "hidden_activation": _activation,
        "scale_decoder_outputs": flag("scale_decoder_outputs", "tie_word_embeddings"),
    },
    root=(),
    copies={f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("decoder", "encoder")},
    tensors={
        "shared": "token_embd",
        "encoder.final_layer_norm": "enc.output_norm",
        "decoder.final_layer_norm": "dec.output_norm",
        "lm_head": "output",
    },
    block_names={"encoder.block": "enc.blk", "decoder.block": "dec.blk"},
    blocks={"layer.0.layer_norm": "attn_norm", **_attention_names("layer.0.SelfAttention", "attn")},
    stack_blocks={
        "encoder.block": _feed_forward_names("layer.1"),
        "decoder.block": {
            "layer.1.layer_norm": "cross_attn_norm",
            **_attention_names("layer.1.EncDecAttention", "cross_attn"),
            **_feed_forward_names("layer.2"),
        },
    },
    gguf_limits={
        "relative_attention_max_distance": implied("attention.relative_max_distance", 128),
        "feed_forward_proj": implied(
            "hidden_activation", lambda model: "gelu_new" if model.find("*.ffn_gate.weight") else "relu"
        ),
    },
    gguf_variants={"t5encoder": lambda model: not model.find("dec.*")},
)


def _position_bias(config: nn.Config, weights: nn.Weights, *, both_ways: bool) -> ops.Weight:
    """Spreads each bucket over its distances: half the buckets hold one each, and the rest widen geometrically."""
    buckets, heads = config.count("attention.relative_buckets_count", least=4), config.heads[0]
    stored = weights.stored("attn_rel_b.weight", buckets, heads)
    each_way = buckets // 2 if both_ways else buckets
    exact = each_way // 2
    farthest = config.count("attention.relative_max_distance", 128, least=exact + 1, most=1 << 16)
    offsets = np.arange(-farthest - 1, farthest + 2)  # One more makes the ends flat, and `attend` continues them.
    distances = np.abs(offsets) if both_ways else np.maximum(-offsets, 0)
    edges = np.geomspace(exact, farthest, each_way - exact, endpoint=False).round(6)
    rows = np.digitize(distances, [*range(1, exact), *edges]) + (offsets > 0) * both_ways * each_way
    weights.add("position_bias", nn.recomputed(stored, (heads, len(rows)), lambda table: table[rows].T))
    return weights.floats("position_bias", heads, len(rows))


class _Attention:
    """Attention with unscaled scores, over whatever it last remembered."""

    def __init__(self, config: nn.Config, weights: nn.Weights, name: str, bias: ops.Weight | None = None) -> None:
        self.name, self.heads, self.bias = weights.name(name), config.heads[0], bias
        self.norm = nn.RMSNorm(weights / f"{name}_norm", config.width, config.rms_epsilon)
        self.queries = nn.Linear(weights / f"{name}_q", config.width, self.heads * config.key_size)
        self.keys = nn.Linear(weights / f"{name}_k", config.width, self.heads * config.key_size)
        self.values = nn.Linear(weights / f"{name}_v", config.width, self.heads * config.value_size)
        self.output = nn.Linear(weights / f"{name}_o", self.heads * config.value_size, config.width)

    def remember(self, x: nn.Tensor, block: int = 1) -> None:
        self.memory = nn.remember(self.name, self.by_head(self.keys(x)), self.by_head(self.values(x)), block=block)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        heads = nn.attend(self.name, self.by_head(self.queries(x)), self.memory, scale=1, bias=self.bias)
        return self.output(heads.reshape(nn.TOKENS, -1)).named(f"{self.name}_out")

    def by_head(self, x: nn.Tensor) -> nn.Tensor:
        return x.reshape(nn.TOKENS, self.heads, -1)


class _Block:
    def __init__(self, config: nn.Config, weights: nn.Weights, bias: ops.Weight, *, decodes: bool) -> None:
        self.weights = weights
        self.attention = _Attention(config, weights, "attn", bias)
        self.cross = _Attention(config, weights, "cross_attn") if decodes else None
        (weights / "cross_attn_rel_b").ignore()  # The first checkpoints have one, which was never used.

        is_gated = "ffn_gate.weight" in weights
        name = config.keys.string("hidden_activation", "gelu_new" if is_gated else "relu")
        if name not in _ACTIVATIONS:
            raise config.keys.invalid("hidden_activation", f"one of {', '.join(_ACTIVATIONS)}")
        hidden = config.feed_forward_widths[0]
        mlp = nn.MLP(config, weights, hidden, activation=_ACTIVATIONS[name], gate="parallel" if is_gated else None)
        self.feed_forward = nn.Residual(nn.RMSNorm(weights / "ffn_norm", config.width, config.rms_epsilon), mlp)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        normed = self.attention.norm(x)
        self.attention.remember(normed, 1 if self.cross else nn.WHOLE_SEQUENCE)
        x = x + self.attention(normed)
        if self.cross:
            x = x + self.cross(self.cross.norm(x))
        return nn.end_block(self.weights, self.feed_forward(x, self.weights.name("ffn_out")))


class _Stack:
    """The encoder or the decoder. A block without a position bias, as all but UMT5's are, uses the first block's."""

    def __init__(self, config: nn.Config, weights: nn.Weights, layers: int, *, decodes: bool) -> None:
        self.blocks = []
        for layer in range(layers):
            own = weights / f"blk.{layer}"
            bias = _position_bias(
                config, own if "attn_rel_b.weight" in own else weights / "blk.0", both_ways=not decodes
            )
            self.blocks.append(_Block(config, own, bias, decodes=decodes))
        self.norm = nn.RMSNorm(weights / "output_norm", config.width, config.rms_epsilon)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        x = x.named(self.blocks[0].weights.name("in"))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class T5Encoder(nn.Architecture):
    table = T5_TABLE.extend("t5encoder", model_types={}, gguf_keys={"attention.causal": False})

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.embedding = nn.Embedding(weights / "token_embd", config.vocabulary_size, config.width)
        self.encoder = _Stack(config, weights / "enc", config.layers, decodes=False)
        (weights / "output").ignore()

    def embed(self, tokens: nn.Tensor) -> nn.Tensor:
        return self.embedding(tokens)

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        return self.encoder(x)


class T5(T5Encoder, nn.EncoderDecoder):
    table = T5_TABLE

    def __new__(cls, config: nn.Config, weights: nn.Weights) -> Any:
        # An encoder's folder has the same model type as the whole.
        has_decoder = "dec.output_norm.weight" in weights or "dec.blk.0.attn_q.weight" in weights
        return super().__new__(cls) if has_decoder else T5Encoder(config, weights)

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        super().__init__(config, weights)
        self.decoder = _Stack(config, weights / "dec", config.count("decoder_block_count", config.layers), decodes=True)
        self.start_token = config.count("decoder_start_token_id", 0, least=0, most=config.vocabulary_size - 1)
        self.output = nn.Linear(weights / "output", config.width, config.vocabulary_size, tied=weights / "token_embd")
        is_scaled = config.keys.flag("scale_decoder_outputs", "output.weight" not in weights)
        self.output_scale = config.width**-0.5 if is_scaled else 1

    def encode(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        encoded = self.encoder(x)
        for block in self.decoder.blocks:
            assert block.cross
            block.cross.remember(encoded)
        return encoded

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        return self.decoder(x)

    def logits(self, hidden: nn.Tensor) -> nn.Tensor:
        return super().logits(hidden * self.output_scale)
