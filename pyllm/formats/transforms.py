"""Lazy changes to stored tensors that both file formats need."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ModelFileError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.tensor_types import BF16, F16, F32

_SINGLE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(0|[1-9]\d{0,8})\.weight", re.ASCII)


def widened(tensor: StoredTensor) -> StoredTensor:
    """A 16-bit float tensor as F32, and any other as it is."""
    if tensor.type not in (F16, BF16):
        return tensor
    return replace(tensor, type=F32, load=lambda: tensor.to_float32().view(np.uint8))


def stacked(name: str, parts: Sequence[StoredTensor]) -> StoredTensor:
    """The tensors, which must be alike, along a new first axis."""
    first = parts[0]
    for part in parts:
        if (part.type, part.shape) != (first.type, first.shape):
            raise misshapen(part, f"differs from {first.name!r}, which is {first.type} {first.shape}")

    def load() -> NDArray[np.uint8]:
        data = np.empty((len(parts), first.nbytes), np.uint8)
        for row, part in zip(data, parts, strict=True):
            row[:] = part.read().ravel()
        return data

    return StoredTensor(name, first.type, (len(parts), *first.shape), load, releasing(*parts))


def concatenated(parts: Sequence[StoredTensor], axis: int) -> StoredTensor:
    """Equal slices of one tensor, joined along `axis`."""
    first = parts[0]
    if axis >= len(first.shape):
        raise misshapen(first, "has too few dimensions")
    for part in parts:
        if (part.type, part.shape) != (first.type, first.shape):
            raise misshapen(part, f"differs from its first slice, {first.type} {first.shape}")
    shape = (*first.shape[:axis], len(parts) * first.shape[axis], *first.shape[axis + 1 :])
    return StoredTensor(
        first.name, first.type, shape, lambda: np.concatenate([part.read() for part in parts], axis), releasing(*parts)
    )


def releasing(*parts: StoredTensor) -> Callable[[], None]:
    """The `release` of a tensor that is made from `parts`."""

    def release() -> None:
        for part in parts:
            part.release()

    return release


def with_stacked_experts(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Early GGUF files of Mixtral hold each expert by itself, as "blk.0.ffn_up.7.weight"."""
    result = dict(tensors)
    stacks: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for name in tensors:
        if (match := _SINGLE_EXPERT.fullmatch(name)) and f"{match[1]}_exps.weight" not in tensors:
            stacks[match[1]][int(match[2])] = result.pop(name)
    for stem, experts in stacks.items():
        if gaps := set(range(len(experts))) - experts.keys():
            raise ModelFileError(f"the model lacks the tensor '{stem}.{min(gaps)}.weight'")
        name = f"{stem}_exps.weight"
        result[name] = stacked(name, [experts[number] for number in sorted(experts)])
    return result


def misshapen(tensor: StoredTensor, problem: str) -> ModelFileError:
    """The exception for a tensor that has a `problem`, which reads like "is not a matrix"."""
    return ModelFileError(f"tensor {tensor.name!r} is {tensor.type} {tensor.shape}, which {problem}")
