"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""

from pyllm import nn
from pyllm.formats import DECODER, heads_fill_width, lacks

PHI3 = DECODER.extend(
    "phi3",
    model_types={"phi3": {}},
    defaults={"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    blocks={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    gguf_limits={"partial_rotary_factor": None, "rope_scaling": lacks("rope_freqs.*"), "head_dim": heads_fill_width},
    gguf_keys={"attention.sliding_window": 0},
)


class Phi3(nn.Decoder):
    table = PHI3

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.rope = nn.Rope(config, weights, interleaved=False)
        self.windows = config.windows()
        super().__init__(config, weights)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.Attention(self.config, weights, layer, self.rope, window=self.windows[layer])

    def make_feed_forward(self, weights: nn.Weights, layer: int) -> nn.Layer:
        return nn.MLP(self.config, weights, self.config.feed_forward_widths[layer], gate="merged")
