"""Llama, Mistral and Mixtral."""

from pyllm import nn
from pyllm.formats import DECODER, flag, full_precision, interleaved, split

_SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MISTRAL = _SIZES | {"sliding_window": 4096}
_MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

LLAMA = DECODER.extend(
    "llama",
    model_types={"llama": {}, "mistral": MISTRAL, "ministral": MISTRAL, "mixtral": _SIZES | _MIXTRAL},
    requires={"is_causal": None},
    keys={
        "attention.causal": flag("is_causal"),
        # Checkpoints that were renamed to Llama may keep the setting, but its code has no window.
        "attention.sliding_window": lambda config: (
            None if config.get("model_type") == "llama" else config.integer("sliding_window", None)
        ),
    },
    required=dict.fromkeys([nn.QKV_BIASES, "*.attn_output.bias"], flag("attention_bias"))
    | {f"*.ffn_{part}.bias": flag("mlp_bias") for part in ("gate", "up", "down")},
    blocks={
        "self_attn.q_proj": interleaved("attn_q"),
        "self_attn.k_proj": interleaved("attn_k"),
        "block_sparse_moe.gate": full_precision("ffn_gate_inp"),
        "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.*.w2": "ffn_down_exps",
        "block_sparse_moe.experts.*.w3": "ffn_up_exps",
        # The experts as transformers 5 holds them, and may save them.
        "mlp.gate": full_precision("ffn_gate_inp"),
        "mlp.experts.gate_up_proj": split("ffn_gate_exps.weight", "ffn_up_exps.weight"),
        "mlp.experts.down_proj": "ffn_down_exps.weight",
    },
    gguf_limits={"rope_scaling": None},
    gguf_keys={"rope.scaling.type": lambda model: model.find("rope_factors_*") and "longrope"},
)


class Llama(nn.Decoder):
    table = LLAMA
    may_see_ahead = True

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=True)
        self.windows, self.block = config.windows(), 1
        if not config.keys.flag("attention.causal", True):
            # Embedding models see both ways, and then a window includes its far ends.
            self.windows, self.block = [window and window + 1 for window in self.windows], nn.WHOLE_SEQUENCE
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.Attention(self.config, weights, layer, self.rope, window=self.windows[layer], block=self.block)
