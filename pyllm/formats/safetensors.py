"""A reader for safetensors files, single, sharded or split for tensor parallelism."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.files import (
    MAX_JSON_VALUES,
    PICKLE_ADVICE,
    is_too_much_json,
    opened,
    quoted,
    read_json,
    wrong_content,
)
from pyllm.formats.tensor_file import TensorEntry, TensorFile
from pyllm.formats.tensor_types import TensorType
from pyllm.formats.transforms import concatenated

SINGLE_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
_PARALLEL_NAME = re.compile(r"(?P<group>pytorch_model-\d+)-TP-(common|(?P<rank>\d{1,9}))\.safetensors", re.ASCII)

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 8

U8 = TensorType("U8", -1, 1, 1)
"""Packed codes. GGUF has no such type, so it has no id."""

_NAMES = ["F32", "F16", "BF16", "F64", "F8_E4M3", "I8", "I16", "I32", "I64"]
_TYPES = {name: TensorType.named(name) for name in _NAMES} | {"U8": U8}


def has_weights(names: Collection[str]) -> bool:
    """Whether a folder with these files has safetensors weights."""
    return SINGLE_NAME in names or INDEX_NAME in names or any(map(is_parallel, names))


def is_parallel(name: str) -> bool:
    """Whether a file of this name is one of a folder that was split for tensor parallelism."""
    return _PARALLEL_NAME.fullmatch(name) is not None


def weight_names(names: Collection[str], index: Callable[[], Path], where: str) -> list[str]:
    """Which of a folder's files hold the weights. `index` gives the path of the shard index, if that is needed."""
    if SINGLE_NAME in names:
        return [SINGLE_NAME]
    if INDEX_NAME in names:
        return _shard_names(index())
    if parallel := _parallel_names(names, where):
        return parallel
    if any(re.fullmatch(r"(pytorch_model|model|consolidated)[^/]*\.(bin|pth?|ckpt)", name) for name in names):
        raise UnsupportedError(f"{where} holds a pickled checkpoint; {PICKLE_ADVICE}")
    raise ModelFileError(f"{where} has no weights: neither {SINGLE_NAME} nor {INDEX_NAME} is there")


def weight_paths(folder: Path) -> list[Path]:
    """The same, for a folder on this machine."""
    names = weight_names([path.name for path in folder.glob("*")], lambda: folder / INDEX_NAME, quoted(folder))
    return [folder / name for name in names]


def read_safetensors(
    paths: Iterable[Path],
    *,
    mmap: bool = True,
    skip: Callable[[str], bool] = lambda name: False,
    split_axis: Callable[[str], int | None] = lambda name: None,
) -> dict[str, StoredTensor]:
    """The tensors of all these files under their own names, less those that `skip` is true of, whatever their type.

    A tensor that has a `split_axis` may have a slice in each of several files. They are joined in the order of `paths`.
    """
    slices: dict[str, list[StoredTensor]] = {}
    for path in paths:
        for name, tensor in _read_file(path, mmap, skip).items():
            if name in slices and split_axis(name) is None:
                raise ModelFileError(f"{quoted(path)} repeats the tensor {name!r} of an earlier shard")
            slices.setdefault(name, []).append(tensor)
    return {
        name: concatenated(parts, split_axis(name) or 0) if parts[1:] else parts[0] for name, parts in slices.items()
    }


def _parallel_names(names: Collection[str], where: str) -> list[str]:
    """These have no index. Each group of tensors has one file that is common to all devices, or a file for each."""
    groups: dict[str, list[tuple[int, str]]] = {}
    for match in filter(None, map(_PARALLEL_NAME.fullmatch, names)):
        groups.setdefault(match["group"], []).append((int(match["rank"] or -1), match[0]))
    ranks = {group: {rank for rank, _ in files if rank >= 0} for group, files in groups.items()}
    devices = max((rank + 1 for found in ranks.values() for rank in found), default=0)
    for group, found in ranks.items():
        if 0 < len(found) < devices:
            absent = min(set(range(len(found) + 1)) - found)
            raise ModelFileError(f"{where} lacks the file '{group}-TP-{absent:03}.safetensors'")
    return [name for group in sorted(groups) for _, name in sorted(groups[group])]


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelFileError(f"{quoted(index)} has no 'weight_map' from tensors to files")
    for name in weight_map.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0\ud800-\udfff]+\.safetensors", name):
            raise ModelFileError(f"{quoted(index)} names {name!r}, which is not a safetensors file in the same folder")
    return sorted(set(weight_map.values()))


def _read_file(path: Path, mapped: bool, skip: Callable[[str], bool]) -> dict[str, StoredTensor]:
    with opened(path) as stream:
        file = TensorFile(path, stream, mapped=mapped)
        start = stream.read(64)
        size = int.from_bytes(start[:8], "little")
        if size > MAX_HEADER_BYTES or not start[8:].lstrip().startswith(b"{"):
            raise wrong_content(path, start, f"is not a safetensors file: it starts with {start[:16]!r}")
        if 8 + size > file.size:
            raise file.cut_short("its header", 8 + size)
        stream.seek(8)
        text = stream.read(size)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {}
        for name, value in pairs:
            if name in fields:
                raise file.error(f"its header has two entries named {name!r}")
            fields[name] = value
        return fields

    try:
        if is_too_much_json(decoded := text.decode()):
            raise file.error(f"its header holds more than the limit of {MAX_JSON_VALUES:,} keys and values")
        header = json.loads(decoded, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        raise file.error("its header is not valid JSON") from None
    header.pop("__metadata__", None)
    return file.tensors((_entry(file, name, fields) for name, fields in header.items() if not skip(name)), 8 + size)


def _entry(file: TensorFile, name: str, fields: Any) -> TensorEntry:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if len(shape) <= MAX_DIMENSIONS:
            if not all(type(number) is int and 0 <= number < 2**63 for number in [*shape, start, end]):
                raise file.error(f"tensor {name!r} has an invalid shape or offset")
            if dtype not in _TYPES:
                raise UnsupportedError(f"tensor {name!r} of {quoted(file.path)} has the unsupported type {dtype!r}")
            if end - start != math.prod(shape) * _TYPES[dtype].block_bytes:
                raise file.error(f"tensor {name!r} has {end - start} bytes, which is wrong for {dtype} {shape}")
            return TensorEntry(name, _TYPES[dtype], tuple(shape), start)
    raise file.error(f"tensor {name!r} lacks a valid 'dtype', 'shape' or 'data_offsets'")
