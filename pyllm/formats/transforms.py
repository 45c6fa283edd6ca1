"""Rules that turn stored tensors into GGUF's current ones. They check shapes at once, and move data lazily."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ModelFileError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.metadata import Metadata
from pyllm.formats.tensor_types import BF16, F16, F32

Rule = Callable[[StoredTensor, Metadata], dict[str, StoredTensor]]
"""From a tensor and the GGUF hyperparameters (such as "block_count") to tensors by their new names."""

_SINGLE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(0|[1-9]\d{0,8})\.weight", re.ASCII)


def interleaved(name: str) -> Rule:
    """For a query or key projection: moves the rows that RoPE pairs, i and i + n/2 of each head, to 2i and 2i + 1."""

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        head_size, rotated = settings.integer("attention.key_length"), settings.integer("rope.dimension_count")
        if tensor.shape[0] % head_size:
            raise _misshapen(tensor, f"does not divide into heads of {head_size}")

        def load() -> NDArray[np.uint8]:
            rows = np.arange(tensor.shape[0]).reshape(-1, head_size)
            halves = rows[:, :rotated].reshape(-1, 2, rotated // 2)
            rows[:, :rotated] = halves.swapaxes(1, 2).reshape(-1, rotated)
            return tensor.read().reshape(rows.size, -1)[rows.ravel()]

        return {name: replace(tensor, load=load) if tensor.nbytes else tensor}

    return rule


def split(*names: str) -> Rule:
    """Cuts the rows of a matrix, or of each matrix in a stack, into equal parts."""

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        if len(tensor.shape) < 2 or tensor.shape[-2] % len(names):
            raise _misshapen(tensor, f"does not divide into {len(names)} matrices")
        *stack, rows, columns = tensor.shape
        shape = (*stack, rows // len(names), columns)

        def load(part: int) -> NDArray[np.uint8]:
            return np.split(tensor.read(), len(names), axis=-2)[part]

        return {name: replace(tensor, shape=shape, load=partial(load, part)) for part, name in enumerate(names)}

    return rule


def full_precision(name: str) -> Rule:
    """Holds a matrix as F32. GGUF does so for routers, where rounding the input would change the choice of experts."""
    return lambda tensor, settings: {name: widened(tensor)}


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
            raise _misshapen(part, f"differs from {first.name!r}, which is {first.type} {first.shape}")

    def load() -> NDArray[np.uint8]:
        data = np.empty((len(parts), first.nbytes), np.uint8)
        for row, part in zip(data, parts, strict=True):
            row[:] = part.read().ravel()
        return data

    def release() -> None:
        for part in parts:
            part.release()

    return StoredTensor(name, first.type, (len(parts), *first.shape), load, release)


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


def _misshapen(tensor: StoredTensor, problem: str) -> ModelFileError:
    return ModelFileError(f"tensor {tensor.name!r} is {tensor.type} {tensor.shape}, which {problem}")
