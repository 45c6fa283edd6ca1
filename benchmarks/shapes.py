"""Writes a GGUF file of random weights with the widths of a real model, for comparing speeds.

It needs the `gguf` package. The model has no vocabulary, so it works on token ids.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import ArrayLike, NDArray

_Type = gguf.GGMLQuantizationType
# A file's type, that of its matrices, and that of the few that it treats as sensitive.
_MIXES = {
    "q4_k": (gguf.LlamaFileType.MOSTLY_Q4_K_S, _Type.Q4_K, _Type.Q4_K),
    "q4_k_m": (gguf.LlamaFileType.MOSTLY_Q4_K_M, _Type.Q4_K, _Type.Q6_K),
    "q8_0": (gguf.LlamaFileType.MOSTLY_Q8_0, _Type.Q8_0, _Type.Q8_0),
}


class RandomModel:
    """A file in the making. Its matrices keep the size of what they multiply, so activations stay near 1."""

    def __init__(self, path: Path, architecture: str, matrix_type: str) -> None:
        self.random = np.random.default_rng(0)
        self._architecture = architecture
        file_type, self._type, self._sensitive_type = _MIXES[matrix_type]
        self._writer = gguf.GGUFWriter(path, architecture)
        self._writer.add_tokenizer_model("no_vocab")
        self._writer.add_file_type(file_type)
        self.keys({"context_length": 1 << 20})

    def keys(self, values: dict[str, float]) -> None:
        for key, value in values.items():
            kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.FLOAT32
            self._writer.add_key_value(f"{self._architecture}.{key}", value, kind)

    def floats(self, name: str, values: ArrayLike) -> None:
        self._writer.add_tensor(name, np.ascontiguousarray(values, np.float32))

    def norm(self, name: str, *shape: int, bias: bool = False) -> None:
        self.floats(f"{name}.weight", np.ones(shape))
        if bias:
            self.floats(f"{name}.bias", np.zeros(shape))

    def float_matrix(self, name: str, *shape: int, gain: float = 1) -> None:
        """For those that llama.cpp never quantizes."""
        self.floats(f"{name}.weight", self.random.normal(0, gain * shape[-1] ** -0.5, shape))

    def matrix(self, name: str, rows: int, columns: int, *, sensitive: bool = False) -> None:
        """In Q8_0 if its rows are not whole blocks of the chosen type."""
        kind = self._sensitive_type if sensitive else self._type
        if columns % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = _Type.Q8_0
        self._writer.add_tensor(f"{name}.weight", self._blocks(kind, rows, columns), raw_dtype=kind)

    def save(self) -> None:
        self._writer.write_header_to_file()
        self._writer.write_kv_data_to_file()
        self._writer.write_tensors_to_file()
        self._writer.close()

    def _blocks(self, kind: _Type, rows: int, columns: int) -> NDArray[Any]:
        """Uniform codes, with scales that give them a mean of 0 and a variance of 1 / columns."""
        length, size = gguf.GGML_QUANT_SIZES[kind]
        count = rows * columns // length
        start = 0
        if kind == _Type.Q8_0:
            blocks = self.random.integers(-127, 128, (count, size), np.int8).view(np.uint8)
            scales = np.array([1 / np.arange(-127, 128).std()])
        elif kind == _Type.Q6_K:
            blocks = self.random.integers(0, 256, (count, size), np.uint8)
            # Each code is multiplied by a random signed byte, and the block's scale comes last.
            start, scales = size - 2, np.array([1 / (np.arange(64).std() * np.arange(256).std())])
        else:
            blocks = self.random.integers(0, 256, (count, size), np.uint8)
            blocks[:, 4:16] = 255  # Every part of a block has the largest scale and minimum, 63.
            scales = np.array([1, 7.5]) / (63 * np.arange(16).std())
        blocks[:, start : start + 2 * len(scales)] = (scales * columns**-0.5).astype("<f2").view(np.uint8)
        return blocks.reshape(rows, -1)


def llama(model: RandomModel, layers: int, width: int = 4096, vocabulary: int = 128256) -> None:
    """As Llama 3 8B, which has 32 layers."""
    hidden, heads, group = width * 7 // 2, width // 128, 4
    model.keys({"embedding_length": width, "vocab_size": vocabulary, "feed_forward_length": hidden})
    model.keys({"attention.head_count": heads, "attention.head_count_kv": heads // group})
    model.keys({"attention.layer_norm_rms_epsilon": 1e-5, "rope.dimension_count": 128, "rope.freq_base": 5e5})
    model.matrix("token_embd", vocabulary, width)
    model.norm("output_norm", width)
    model.matrix("output", vocabulary, width, sensitive=True)
    for layer in range(layers):
        # Q4_K_M gives more bits to the first and last eighths of the layers, and to a third of those between.
        sensitive = layer not in range(layers // 8, 7 * layers // 8) or (layer - layers // 8) % 3 == 2
        for name in ("attn_norm", "ffn_norm"):
            model.norm(f"blk.{layer}.{name}", width)
        for name, rows in {"attn_q": width, "attn_k": width // group, "attn_output": width}.items():
            model.matrix(f"blk.{layer}.{name}", rows, width)
        model.matrix(f"blk.{layer}.attn_v", width // group, width, sensitive=sensitive)
        for name in ("ffn_gate", "ffn_up"):
            model.matrix(f"blk.{layer}.{name}", hidden, width)
        model.matrix(f"blk.{layer}.ffn_down", width, hidden, sensitive=sensitive)


def _state_space(model: RandomModel, layers: int, width: int, vocabulary: int, channels: int, steps: int) -> None:
    """What both Mambas have. Each layer convolves `channels`, and has `steps` step sizes."""
    model.keys(
        {"embedding_length": width, "vocab_size": vocabulary, "feed_forward_length": 0, "attention.head_count": 0}
    )
    model.keys({"ssm.inner_size": 2 * width, "ssm.conv_kernel": 4, "attention.layer_norm_rms_epsilon": 1e-5})
    model.matrix("token_embd", vocabulary, width)
    model.norm("output_norm", width)
    for layer in range(layers):
        model.norm(f"blk.{layer}.attn_norm", width)
        model.float_matrix(f"blk.{layer}.ssm_conv1d", channels, 4)
        model.floats(f"blk.{layer}.ssm_conv1d.bias", np.zeros(channels))
        model.floats(f"blk.{layer}.ssm_dt.bias", model.random.uniform(np.log(0.001), np.log(0.1), steps))
        model.matrix(f"blk.{layer}.ssm_out", width, 2 * width)


def mamba(model: RandomModel, layers: int) -> None:
    """As mamba-1.4b, which has 48 layers."""
    width, inner, size, rank = 2048, 4096, 16, 128
    _state_space(model, layers, width, vocabulary=50280, channels=inner, steps=inner)
    model.keys({"ssm.state_size": size, "ssm.time_step_rank": rank})
    for layer in range(layers):
        model.matrix(f"blk.{layer}.ssm_in", 2 * inner, width)
        model.matrix(f"blk.{layer}.ssm_x", rank + 2 * size, inner)
        model.matrix(f"blk.{layer}.ssm_dt", inner, rank)
        model.floats(f"blk.{layer}.ssm_a", np.tile(-np.arange(1, size + 1), (inner, 1)))
        model.floats(f"blk.{layer}.ssm_d", np.ones(inner))


def mamba2(model: RandomModel, layers: int) -> None:
    """As mamba2-780m, which has 48 layers."""
    width, inner, size, heads = 1536, 3072, 128, 48
    _state_space(model, layers, width, vocabulary=50288, channels=inner + 2 * size, steps=heads)
    model.keys({"ssm.state_size": size, "ssm.time_step_rank": heads, "ssm.group_count": 1})
    for layer in range(layers):
        model.matrix(f"blk.{layer}.ssm_in", 2 * inner + 2 * size + heads, width)
        model.floats(f"blk.{layer}.ssm_a", model.random.uniform(-16, -1, (heads, 1)))
        model.floats(f"blk.{layer}.ssm_d", np.ones((heads, 1)))
        model.norm(f"blk.{layer}.ssm_norm", 1, inner)


def rwkv6(model: RandomModel, layers: int) -> None:
    """As RWKV6 1.6B, which has 24 layers."""
    width, hidden, vocabulary, size, blend_rank, decay_rank = 2048, 7168, 65536, 64, 32, 64
    model.keys({"embedding_length": width, "vocab_size": vocabulary, "feed_forward_length": hidden})
    model.keys({"wkv.head_size": size, "time_mix_extra_dim": blend_rank, "time_decay_extra_dim": decay_rank})
    model.keys({"attention.layer_norm_epsilon": 1e-5, "attention.head_count": 0, "rescale_every_n_layers": 6})
    for name in ("token_embd", "output"):
        model.matrix(name, vocabulary, width)
        model.norm(f"{name}_norm", width, bias=True)
    for block in (f"blk.{layer}" for layer in range(layers)):
        for name in ("attn_norm", "attn_norm_2", "time_mix_ln"):
            model.norm(f"{block}.{name}", width, bias=True)
        for name in ("time_mix_lerp_x", "channel_mix_lerp_k", "channel_mix_lerp_r"):
            model.floats(f"{block}.{name}.weight", model.random.random(width))
        model.floats(f"{block}.time_mix_lerp_fused.weight", model.random.random((5, 1, 1, width)))
        model.floats(f"{block}.time_mix_first.weight", model.random.random((width // size, size)))
        model.floats(f"{block}.time_mix_decay.weight", model.random.uniform(-6, -1, width))
        model.float_matrix(f"{block}.time_mix_w1", 5 * blend_rank, width)
        model.float_matrix(f"{block}.time_mix_w2", 5, width, blend_rank, gain=0.1)
        model.float_matrix(f"{block}.time_mix_decay_w1", decay_rank, width)
        model.float_matrix(f"{block}.time_mix_decay_w2", width, decay_rank, gain=0.5)
        for name in ("receptance", "key", "value", "gate", "output"):
            model.matrix(f"{block}.time_mix_{name}", width, width)
        model.matrix(f"{block}.channel_mix_receptance", width, width)
        model.matrix(f"{block}.channel_mix_key", hidden, width)
        model.matrix(f"{block}.channel_mix_value", width, hidden)


def main() -> None:
    shapes: dict[str, Callable[[RandomModel, int], None]] = {
        shape.__name__: shape for shape in (llama, mamba, mamba2, rwkv6)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=shapes)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--type", choices=_MIXES, default="q4_k", type=str.lower, help="of the matrices")
    options = parser.parse_args()
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    if options.type == "q4_k_m" and options.architecture != "llama":
        parser.error("only llama has the mix of q4_k_m")
    model = RandomModel(options.path, options.architecture, options.type)
    model.keys({"block_count": options.layers})
    shapes[options.architecture](model, options.layers)
    model.save()


if __name__ == "__main__":
    main()
