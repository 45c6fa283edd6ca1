"""BERT, RoBERTa and XLM-RoBERTa: post-norm encoders with learned positions."""

import math

from pyllm import nn
from pyllm.formats import (
    HuggingFaceTable,
    Metadata,
    StoredTensor,
    applied,
    constant,
    flag,
    integer,
    labels,
    number,
    scoring,
    size_of,
    split,
)

_SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_ROBERTA = {"pad_token_id": 1}


def _unused_positions(config: Metadata) -> int:
    """RoBERTa numbers its positions from just after the id of its padding token."""
    return 0 if config.string("model_type") == "bert" else config.integer("pad_token_id") + 1


def _used_positions(tensor: StoredTensor, keys: Metadata) -> dict[str, StoredTensor]:
    rest = split(None, "position_embd", sizes=["unused_positions", -1])
    return applied(rest if keys.integer("unused_positions") else "position_embd", tensor, keys)


def _pooler(tensor: StoredTensor, keys: Metadata) -> dict[str, StoredTensor]:
    """BERT's is the first layer of its classifier. Older RoBERTa checkpoints have one that nothing uses."""
    return applied(None if keys.integer("unused_positions", 0) else scoring("cls"), tensor, keys)


BERT = HuggingFaceTable(
    architecture="bert",
    model_types={"bert": {}, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA, "camembert": _ROBERTA},
    defaults=_SIZES | {"max_position_embeddings": 512, "layer_norm_eps": 1e-12},
    requires={"hidden_act": ["gelu"], "position_embedding_type": ["absolute"], "add_cross_attention": [False]},
    keys={
        "vocab_size": integer("vocab_size"),
        "unused_positions": _unused_positions,
        "context_length": lambda config: config.integer("max_position_embeddings") - _unused_positions(config),
        "block_count": integer("num_hidden_layers"),
        "embedding_length": integer("hidden_size"),
        "feed_forward_length": integer("intermediate_size"),
        "attention.head_count": integer("num_attention_heads"),
        "attention.layer_norm_epsilon": number("layer_norm_eps"),
        "attention.causal": flag("is_decoder"),
        "classifier.output_labels": labels,
    },
    required=dict.fromkeys(["token_types.weight", "cls.*"], constant(True)),
    root=("bert.", "roberta."),
    ignored=("cls.*", "lm_head.*", "qa_outputs.*", "embeddings.*_ids"),
    tensors={
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": _used_positions,
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "pooler.dense": _pooler,
        "classifier": scoring("cls.output"),
        "classifier.dense": scoring("cls"),
        "classifier.out_proj": scoring("cls.output"),
    },
    block_names={"encoder.layer": "blk"},
    blocks={
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
    },
    gguf_keys={"attention.causal": False, "tokenizer.ggml.token_type_count": size_of("token_types.weight", 0)},
)


class Block:
    def __init__(self, config: nn.Config, weights: nn.Weights, layer: int) -> None:
        self.weights = weights
        block = 1 if config.keys.flag("attention.causal", False) else nn.WHOLE_SEQUENCE
        self.attention = nn.Attention(config, weights, layer, rope=None, block=block)
        self.attention_norm = nn.LayerNorm(weights / "attn_output_norm", config.width, config.layer_norm_epsilon)
        self.mlp = nn.MLP(config, weights, config.feed_forward_widths[layer], activation=nn.ops.gelu_erf, gate=None)
        self.mlp_norm = nn.LayerNorm(weights / "layer_output_norm", config.width, config.layer_norm_epsilon)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        x = self.attention_norm(x + self.attention(x))
        return nn.end_block(self.weights, self.mlp_norm(x + self.mlp(x).named(self.weights.name("ffn_out"))))


class Bert(nn.Architecture):
    table = BERT
    required = ("blk.*.bias", "*_norm.bias")

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.embedding = nn.Embedding(weights / "token_embd", config.vocabulary_size, config.width)
        self.positions = nn.Embedding(weights / "position_embd", config.context_length, config.width)
        types = weights / "token_types"
        type_count = math.prod(types.shape("weight")[:-1]) if "weight" in types else 0
        self.segments = nn.Embedding(types, type_count, config.width) if type_count > 1 else None
        self.only_segment = None if self.segments else types.optional("weight", config.width)
        self.norm = nn.LayerNorm(weights / "token_embd_norm", config.width, config.layer_norm_epsilon)
        self.blocks = [Block(config, weights / f"blk.{layer}", layer) for layer in range(config.layers)]

    def embed(self, tokens: nn.Tensor) -> nn.Tensor:
        return self.embedding(tokens)

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        if self.segments:
            x = x + self.segments(batch.input("segments", integer=True))
        elif self.only_segment:
            x = x + self.only_segment
        x = self.norm(x + self.positions(batch.positions)).named("blk.0.in")
        for block in self.blocks:
            x = block(x)
        return x
