"""LoRA adapters, from GGUF files and PEFT folders, as changes to the layers of one model."""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend, supports_type
from pyllm.errors import ModelFileError, ModelWarning, UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.files import quoted, some_of
from pyllm.formats.gguf import open_gguf
from pyllm.formats.low_rank import LowRank, Site
from pyllm.formats.metadata import Metadata
from pyllm.formats.peft import PeftFolder
from pyllm.formats.table import HuggingFaceTable
from pyllm.formats.tensor_types import F32

_GGUF_FACTOR = re.compile(r"(.+)\.weight\.lora_([ab])")
# Rounding to 4 bits moves a row by a tenth of its length. Another token's row is more than its length away.
_ROUNDING = 0.3
ROWS_AT_ONCE = 1024


def _attention_rows(keys: Metadata, _: int) -> list[int]:
    heads, shared = keys.integer("attention.head_count"), keys.integer("attention.head_count_kv")
    size = keys.integer("attention.key_length")
    return [heads * size, shared * size, shared * keys.integer("attention.value_length")]


def _halves(_: Metadata, total: int) -> list[int]:
    return [total // 2] * 2


def _gated_rows(keys: Metadata, total: int) -> list[int]:
    return [total - keys.integer("ssm.inner_size"), keys.integer("ssm.inner_size")]


# What some files hold as one matrix, others hold in parts. An adapter in either form fits a model in either.
MERGED: dict[str, tuple[tuple[str, ...], Callable[[Metadata, int], list[int]]]] = {
    "attn_qkv": (("attn_q", "attn_k", "attn_v"), _attention_rows),
    "ffn_gate_up_exps": (("ffn_gate_exps", "ffn_up_exps"), _halves),
    "attn_qkv_gate": (("attn_qkv", "attn_gate"), _gated_rows),
    "ssm_beta_alpha": (("ssm_beta", "ssm_alpha"), _halves),
}


@dataclass(frozen=True)
class BaseModel:
    """What an adapter has to fit."""

    table: HuggingFaceTable
    keys: Metadata
    """Its hyperparameters, less the architecture's prefix."""
    sites: Mapping[Site, tuple[int, ...]]
    """Its layers, with the shapes of their matrices."""
    holds: Callable[[str, StoredTensor], bool]
    """Whether a matrix has the values of the layer with this name."""
    is_gguf: bool
    """Some families' matrices are scaled in GGUF, and what changes them has to be too."""


def are_close(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> bool:
    """Whether some rows of an embedding are the same, but for rounding."""
    # The rows of unused tokens can be so small that they round to nothing.
    with np.errstate(all="ignore"):
        return bool((np.linalg.norm(ours - theirs, axis=1) <= _ROUNDING * np.linalg.norm(theirs, axis=1) + 1e-3).all())


def read_adapter(path: Path, base: BaseModel) -> dict[Site, LowRank]:
    """The change to each layer. A tensor that changes no layer, or does not fit its own, is an error."""
    changes = _read_peft(path, base) if path.is_dir() else _read_gguf(path, base)
    if not changes:
        raise ModelFileError(f"{quoted(path)} holds no LoRA tensors")
    fitted: dict[Site, LowRank] = {}
    for site, change in changes.items():
        if path.is_dir() == base.is_gguf and (factor := base.table.gguf_factor(f"{site.name}.weight", base.keys)) != 1:
            change = replace(change, scale=change.scale * (factor if base.is_gguf else 1 / factor))
        for target, part in _fitted(site, change, base, path).items():
            fitted[target] = fitted[target] + part if target in fitted else part
    return fitted


def _read_peft(path: Path, base: BaseModel) -> dict[Site, LowRank]:
    folder = PeftFolder(path, base.table, base.keys)
    changes = folder.changes(lambda site, change: _fitted(site, change, base, path))
    for name, copy in folder.copies.items():
        if not base.holds(name, copy):
            raise ModelFileError(
                f"{quoted(path)} was made for another base model, or with a changed vocabulary: "
                f"its {copy.name!r} of {list(copy.shape)} is not this model's {name!r}"
            )
    if skipped := sorted(folder.skipped):
        modules = some_of(skipped)
        if not changes:
            raise UnsupportedError(f"{quoted(path)} changes only parts that are not run: {modules}")
        warnings.warn(f"{quoted(path)} also changes parts that are not run: {modules}", ModelWarning, stacklevel=5)
    return changes


def _read_gguf(path: Path, base: BaseModel) -> dict[Site, LowRank]:
    checkpoint = open_gguf(path, mmap=False)
    metadata = checkpoint.metadata
    if (kind := metadata.string("general.type", "model")) != "adapter":
        raise ModelFileError(f"{quoted(path)} is not an adapter: its 'general.type' is {kind!r}")
    if (kind := metadata.string("adapter.type")) != "lora":
        raise UnsupportedError(f"{quoted(path)} has the 'adapter.type' {kind!r}, and only 'lora' is supported")
    if checkpoint.architecture not in (base.table.architecture, *base.table.gguf_variants):
        raise ModelFileError(
            f"{quoted(path)} was made for another base model: "
            f"its architecture is {checkpoint.architecture!r}, and the model's is {base.table.architecture!r}"
        )
    if len(metadata.array("adapter.alora.invocation_tokens", np.empty(0))):
        raise UnsupportedError(
            f"{quoted(path)} is an activated LoRA ('adapter.alora.invocation_tokens'), which is not supported"
        )

    pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        if match := _GGUF_FACTOR.fullmatch(name):
            pairs[match[1]][match[2]] = tensor
        elif not name.endswith("_norm.weight"):  # Adapters that are extracted from a model's weights carry these.
            raise ModelFileError(f"{quoted(path)} has the tensor {name!r}, which is not a LoRA factor")

    alpha, changes = metadata.number("adapter.lora.alpha", 0), {}
    for name, pair in pairs.items():
        for letter in {"a", "b"} - pair.keys():
            raise ModelFileError(f"{quoted(path)} lacks the tensor '{name}.weight.lora_{letter}'")
        a, b, is_lookup = _values(pair["a"]), _values(pair["b"]), name == "token_embd"
        left, right = (a, b.T) if is_lookup else (b, a)
        try:
            # Heads that share a factor have it once.
            stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
            is_pair = left.shape[-1] == right.shape[-2] and left.ndim > 1
        except (ValueError, IndexError):
            is_pair = False
        if not is_pair:
            raise ModelFileError(
                f"the factors of {name!r} in {quoted(path)} do not go together: {list(a.shape)} and {list(b.shape)}"
            )
        left, right = (np.broadcast_to(factor, stack + factor.shape[-2:]) for factor in (left, right))
        changes[Site(name, is_lookup)] = LowRank(left, right, alpha / left.shape[-1] if alpha else 1.0)
    return changes


def _values(tensor: StoredTensor) -> NDArray[np.float32]:
    if not supports_type(tensor.type.code):
        raise UnsupportedError(f"tensor {tensor.name!r} has the type {tensor.type}, which is not supported")
    if not tensor.nbytes:
        raise ModelFileError(f"tensor {tensor.name!r} is empty")
    data = Backend(threads=1).convert(tensor.read(), tensor.type.code, F32.code, tensor.shape[-1])
    return data.view(np.float32).reshape(tensor.shape)


def _fitted(site: Site, change: LowRank, base: BaseModel, path: Path) -> dict[Site, LowRank]:
    """The change, for the layer or the layers that have this matrix in the model."""

    def expect(shape: tuple[int, ...]) -> None:
        if change.shape != shape:
            raise ModelFileError(
                f"{quoted(path)} was made for another base model: "
                f"its {site.name!r} is {list(change.shape)}, and the model's is {list(shape)}"
            )

    if site in base.sites:
        expect(base.sites[site])
        return {site: change}

    prefix, dot, stem = site.name.rpartition(".")
    keys, values = (Site(f"{prefix}.attn_{part}_b") for part in "kv")
    if stem == "attn_kv_b" and keys in base.sites:
        # Each head has rows for its key, then for its value. The model holds them apart, and the first transposed.
        (heads, rank, key_size), value_size = base.sites[keys], base.sites[values][1]
        expect((heads * (key_size + value_size), rank))
        by_head = change.parted(heads)
        return {keys: by_head.taken(1, slice(key_size)).transposed(), values: by_head.taken(1, slice(key_size, None))}
    for merged, (parts, rows_of) in MERGED.items():
        whole, members = (site._replace(name=prefix + dot + merged), [Site(prefix + dot + part) for part in parts])
        if stem in parts and whole in base.sites:
            *stack, total, columns = base.sites[whole]
            sizes, index = rows_of(base.keys, total), parts.index(stem)
            if sum(sizes) == total:
                expect((*stack, sizes[index], columns))
                return {whole: change.padded(sum(sizes[:index]), sum(sizes[index + 1 :]))}
        if site == whole and all(member in base.sites for member in members):
            *stack, _, columns = base.sites[members[0]]
            ends = list(itertools.accumulate((base.sites[member][-2] for member in members), initial=0))
            expect((*stack, ends[-1], columns))
            cuts = itertools.starmap(slice, itertools.pairwise(ends))
            return {member: change.taken(len(stack), cut) for member, cut in zip(members, cuts, strict=True)}
    raise ModelFileError(
        f"{quoted(path)} was made for another base model, or for a part that cannot be adapted: "
        f"it changes {site.name!r}, and the model has no such {'embedding' if site.is_lookup else 'linear layer'}"
    )
