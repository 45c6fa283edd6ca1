"""Ministral 3 and Mistral Small 3: Llama, with attention that sharpens at distant positions."""

import math

from pyllm import nn
from pyllm.formats import integer, number
from pyllm.models.llama import LLAMA, MISTRAL, Llama

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
_MINISTRAL = {"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144}

MISTRAL3 = LLAMA.extend(
    "mistral3",
    model_types={
        "mistral3": {"tie_word_embeddings": True},
        "ministral3": _MINISTRAL
        | {"rms_norm_eps": 1e-5, "sliding_window": None}
        | {"rope_parameters": _YARN | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}},
    },
    defaults=MISTRAL,
    # "mistral3" is only the multimodal wrapper, which can also hold text models of other families.
    requires={"model_type": ["ministral3", "mistral"]},
    keys={
        "attention.temperature_scale": number(
            "rope_scaling.llama_4_scaling_beta", "rope_parameters.llama_4_scaling_beta"
        ),
        "attention.temperature_length": integer(
            "rope_scaling.original_max_position_embeddings", "rope_parameters.original_max_position_embeddings"
        ),
    },
)


class _Attention(nn.Attention):
    sharpness: nn.Tensor | None = None
    """[tokens, 1, 1]: what each token's scores are multiplied by."""

    def project(self, x: nn.Tensor) -> list[nn.Tensor]:
        queries, keys, values = super().project(x)
        return [queries if self.sharpness is None else queries * self.sharpness, keys, values]


class Mistral3(Llama):
    table = MISTRAL3

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.attentions: list[_Attention] = []
        self.scale = config.positive("attention.scale", 0)
        self.growth = config.keys.number("attention.temperature_scale", 0)
        if self.growth:
            original = config.count("rope.scaling.original_context_length", config.context_length)
            self.span = config.count("attention.temperature_length", original)
        super().__init__(config, weights)
        # This is "mscale_all_dim" itself, and not a tenth of it as in deepseek2. At 1 it cancels YaRN's magnitude.
        weight = config.not_negative("rope.scaling.yarn_log_multiplier", 0)
        self.rope.magnitude /= 1 + 0.1 * weight * math.log(self.rope.yarn_factor)

    def make_mixer(self, weights: nn.Weights, layer: int) -> nn.Layer:
        window = self.windows[layer]
        attention = _Attention(
            self.config, weights, layer, self.rope, scale=self.scale, window=window, block=self.block
        )
        self.attentions.append(attention)
        return attention

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        if self.growth:
            spans = nn.ops.floor(nn.ops.to_float(batch.positions).reshape(nn.TOKENS, 1, 1) / self.span)
            sharpness = 1 + self.growth * nn.ops.log(1 + spans)
            for attention in self.attentions:
                attention.sharpness = sharpness
        return super().forward(x, batch)
