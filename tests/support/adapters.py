"""Tiny seeded random LoRA adapters, and the models that merging them in NumPy gives."""

import gguf
import numpy as np

from tests.support.models import write_file


def matrices(path):
    """The values of a GGUF model's matrices, by the names of their layers."""
    tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1]
    return {each.name.removesuffix(".weight"): gguf.dequantize(each.data, each.tensor_type) for each in tensors}


def random_factors(shapes, seed=0, rank=None):
    """{layer: (B, A)}, whose product has the layer's shape. Without a `rank`, the layers' differ."""
    random, factors = np.random.default_rng(seed), {}
    for index, (name, (*stack, rows, columns)) in enumerate(shapes.items()):
        inner = rank or (1, 3, 8, 20)[index % 4]
        left, right = random.normal(0, 0.2, (*stack, rows, inner)), random.normal(0, 0.1, (*stack, inner, columns))
        factors[name] = left.astype(np.float32), right.astype(np.float32)
    return factors


def factors_for(path, seed=0, rank=None):
    """For every matrix of a GGUF model."""
    return random_factors({name: values.shape for name, values in matrices(path).items()}, seed, rank)


def write_adapter(path, factors, architecture="llama", *, alpha=2.0, kind="F32", metadata=None, tensors=None):
    """`metadata` and `tensors` replace or add entries, and None removes one."""
    contents = {}
    for name, (left, right) in factors.items():
        pair = (left, right.T) if name == "token_embd" else (right, left)
        for letter, values in zip("ab", pair, strict=True):
            data = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[kind])
            contents[f"{name}.weight.lora_{letter}"] = data, kind
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    return write_file(path, architecture, keys | (metadata or {}), contents | (tensors or {}))


def merged(path, *adapters, alpha=2.0):
    """The matrices of a model after adding some (factors, scale), as `write_gguf` takes them."""
    result = matrices(path)
    result.setdefault("output", result["token_embd"])
    for factors, scale in adapters:
        for name, (left, right) in factors.items():
            result[name] = result[name] + scale * (alpha / left.shape[-1] if alpha else 1) * (left @ right)
    return {f"{name}.weight": values.astype(np.float32) for name, values in result.items()}
