"""BLOOM, whose only sense of position is ALiBi: each head's scores fall in a straight line with distance."""

import numpy as np
from numpy.typing import NDArray

from pyllm import nn
from pyllm.formats import HuggingFaceTable, StoredTensor, integer, labels, lacks, number, reordered, scoring

_width = integer("n_embed", "hidden_size")

BLOOM = HuggingFaceTable(
    architecture="bloom",
    model_types={"bloom": {}},
    defaults={"vocab_size": 250880, "seq_length": 2048, "hidden_size": 64, "n_layer": 2, "n_head": 8}
    | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    requires={"apply_residual_connection_post_layernorm": [False], "is_causal": [True]},
    keys={
        "vocab_size": integer("vocab_size"),
        "context_length": integer("seq_length"),
        "block_count": integer("num_hidden_layers", "n_layer"),
        "embedding_length": _width,
        "feed_forward_length": lambda config: 4 * _width(config),
        "attention.head_count": integer("num_attention_heads", "n_head"),
        "attention.layer_norm_epsilon": number("layer_norm_epsilon"),
        "classifier.output_labels": labels,
    },
    root="transformer.",
    block_names={"h": "blk"},
    tensors={
        "word_embeddings": "token_embd",
        "word_embeddings_layernorm": "token_embd_norm",
        "ln_f": "output_norm",
        "lm_head": "output",
        "score": scoring("cls.output"),
    },
    blocks={
        "input_layernorm": "attn_norm",
        "self_attention.query_key_value": reordered(
            "attn_qkv", lambda rows, keys: rows.reshape(keys.integer("attention.head_count"), 3, -1).swapaxes(0, 1)
        ),
        "self_attention.dense": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    },
    gguf_limits={"architectures": lacks("cls.*")},
)


def _slopes(heads: int) -> NDArray[np.float64]:
    """A power of two of heads step geometrically down to 1/256. Any others take the half steps between those."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.exp2(-8 * steps / whole)


class Bloom(nn.Decoder):
    table = BLOOM
    required = ("blk.*.bias", "*_norm.bias")

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.embedding_norm = nn.LayerNorm(weights / "token_embd_norm", config.width, config.layer_norm_epsilon)
        heads = config.count("attention.head_count", most=config.width)
        weights.add("alibi", StoredTensor.from_floats("alibi", np.outer(_slopes(heads), [-1, 0, 1])))
        self.alibi = weights.floats("alibi", heads, 3)
        super().__init__(config, weights)

    def make_norm(self, weights: nn.Weights) -> nn.Layer:
        return nn.LayerNorm(weights, self.config.width, self.config.layer_norm_epsilon)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.Attention(self.config, weights, layer, rope=None, bias=self.alibi)

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.MLP(self.config, weights, self.config.feed_forward_widths[layer], activation=nn.ops.gelu, gate=None)

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        # Not in `embed`, because embeddings that a caller gives go through the norm too.
        return super().forward(self.embedding_norm(x), batch)
