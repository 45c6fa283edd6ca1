"""WavTokenizer's decoder, which turns audio codes into the frames of a spectrogram."""

import copy

from pyllm import nn
from pyllm.formats import HuggingFaceTable

_POSITION_BLOCKS = 6


class Convolution:
    """Mixes all channels of nearby tokens, as one product with their rows end to end."""

    def __init__(self, weights: nn.Weights, inputs: int, outputs: int, taps: int) -> None:
        kernel, unrolled = weights.stored("weight", outputs, inputs, taps), weights / "unrolled"
        unrolled.add("weight", nn.recomputed(kernel, (outputs, taps * inputs), lambda values: values.swapaxes(1, 2)))
        unrolled.add("bias", weights.stored("bias", outputs))
        self.linear = nn.Linear(unrolled, taps * inputs, outputs)
        self.name, self.reach = weights.prefix, taps // 2

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return self.linear(nn.ops.neighbours(x, self.reach, self.reach).reshape(nn.TOKENS, -1)).named(self.name)


class GroupNorm:
    """Its statistics are over a group of channels, and all the tokens of the sequence."""

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        self.name = weights.prefix
        self.group_size = config.quotient(config.width, "attention.group_norm_groups")
        self.epsilon = config.not_negative("attention.group_norm_epsilon")
        self.scale, self.bias = weights.floats("weight", config.width), weights.floats("bias", config.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        groups = nn.ops.group_norm(x.reshape(nn.TOKENS, -1, self.group_size), self.epsilon)
        return (groups.reshape(nn.TOKENS, -1) * self.scale + self.bias).named(self.name)


def _resnet(config: nn.Config, weights: nn.Weights) -> nn.Layer:
    norms = [GroupNorm(config, weights / name) for name in ("norm1", "norm2")]
    first, second = (Convolution(weights / name, config.width, config.width, 3) for name in ("conv1", "conv2"))
    return nn.Residual(norms[0], lambda x: second(nn.ops.silu(norms[1](first(nn.ops.silu(x))))))


def _attention(config: nn.Config, weights: nn.Weights) -> nn.Layer:
    attention = nn.Attention(config, weights, 0, rope=None, block=nn.WHOLE_SEQUENCE)
    return nn.Residual(GroupNorm(config, weights / "attn_norm"), attention)


def _convnext(config: nn.Config, weights: nn.Weights) -> nn.Layer:
    width, hidden = config.width, config.count("feed_forward_length")
    mix = nn.DepthwiseConvolution(weights / "dw", width, 7, causal=False)
    norm = nn.LayerNorm(weights / "norm", width, config.layer_norm_epsilon)
    up, down = nn.Linear(weights / "pw1", width, hidden), nn.Linear(weights / "pw2", hidden, width)
    gamma = weights.floats("gamma.weight", width)
    return lambda x: nn.end_block(weights, x + down(nn.ops.gelu_erf(up(norm(mix(x))))) * gamma)


class WavTokenizerDecoder(nn.Architecture):
    table = HuggingFaceTable(architecture="wavtokenizer-dec", model_types={})
    required = ("*.bias",)
    pooling = "none"

    def __init__(self, config: nn.Config, weights: nn.Weights) -> None:
        features, width = config.count("features_length"), config.count("posnet.embedding_length")
        config.count("convnext.embedding_length", least=width, most=width)
        config.count("posnet.block_count", least=_POSITION_BLOCKS, most=_POSITION_BLOCKS)
        config.count("attention.head_count", most=1)
        inner = copy.copy(config)
        inner.width = width  # The file's own is that of the output.

        self.embedding = nn.Embedding(weights / "token_embd", config.vocabulary_size, features)
        position_blocks = [_resnet, _resnet, _attention, _resnet, _resnet]
        self.layers: list[nn.Layer] = [
            Convolution(weights / "conv1d", features, width, 7),
            *(make(inner, weights / f"posnet.{index}") for index, make in enumerate(position_blocks)),
            GroupNorm(inner, weights / "posnet.5.attn_norm"),
            nn.LayerNorm(weights / "token_embd_norm", width, config.layer_norm_epsilon),
            *(_convnext(inner, weights / f"convnext.{index}") for index in range(config.count("convnext.block_count"))),
            nn.LayerNorm(weights / "output_norm", width, config.layer_norm_epsilon),
            nn.Linear(weights / "output", width, config.width),
        ]

    def embed(self, tokens: nn.Tensor) -> nn.Tensor:
        return self.embedding(tokens)

    def forward(self, x: nn.Tensor, batch: nn.Batch) -> nn.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
