"""Turns a PEFT adapter into the keys and tensors of a GGUF LoRA."""

import functools
import math
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm import nn
from pyllm.conversion.exporting import gguf_table
from pyllm.conversion.paths import files_in, files_of
from pyllm.conversion.writing import Contents
from pyllm.engine.adapter_loader import complete_keys
from pyllm.engine.network import Network
from pyllm.engine.opening import open_checkpoint
from pyllm.engine.options import ContextSettings
from pyllm.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllm.formats import Checkpoint, Metadata, StoredTensor, read_json
from pyllm.formats.adapter import ROWS_AT_ONCE, BaseModel, are_close, read_adapter
from pyllm.formats.files import StrPath, quoted
from pyllm.formats.low_rank import LowRank, Site


def adapter_contents(folder: Path, base: StrPath | None, overrides: Mapping[str, Any]) -> Contents:
    """The adapter is checked against its base model, whose weights are read only to compare saved copies."""
    named = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
    checkpoint = _open_base(folder, named) if base is None else open_checkpoint(base)
    network = Network(checkpoint)
    sites = network.adaptable(ContextSettings.parse({"threads": 1}, network.config.context_length)).sites
    shapes = {site: matrix.shape for site, matrix in sites.items()}
    keys, table = complete_keys(network.config), gguf_table(checkpoint)
    holds = functools.partial(_holds, checkpoint)
    changes = read_adapter(folder, BaseModel(network.architecture.table, keys, shapes, holds, is_gguf=True))

    # The file has one alpha, and each layer's scale is that over its rank. Any other scale goes into its factors.
    alphas = {site: change.scale * change.left.shape[-1] for site, change in changes.items()}
    alpha = float(np.float32(statistics.mode(alphas.values()))) or 1.0
    tensors: dict[str, StoredTensor] = {}
    for site, change in changes.items():
        _check_site(site, network, folder)
        tensors |= _factors(site, change, alphas[site] / alpha)
    values = {
        "general.architecture": table.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
    }
    values = dict(Metadata(values).overridden(overrides).items())
    return Contents(values, tensors, list(tensors.values()), [], [*files_in(folder), *files_of(checkpoint)])


def _open_base(folder: Path, named: object) -> Checkpoint:
    advice = "name it with base= (--base)"
    if not isinstance(named, str) or not named:
        raise ArgumentError(f"{quoted(folder)} does not say which model it adapts; {advice}")
    try:
        return open_checkpoint(named)
    except ModelFileError as error:
        raise ModelFileError(f"the base model of {quoted(folder)} cannot be opened: {error}; {advice}") from None


def _check_site(site: Site, network: Network, folder: Path) -> None:
    base = network.checkpoint
    if site.name in ("token_embd", "output") and "output.weight" in network.weights.ties:
        problem = "the base model ties its embedding to its output, and GGUF has one name for both"
    elif site.is_lookup and site.name != "token_embd":
        problem = "the only table that a GGUF adapter can change is the embedding"
    elif f"{site.name}.weight" not in base.tensors:
        problem = f"{quoted(base.path)} holds that matrix in another form; take the Hugging Face folder as the base"
    else:
        return
    raise UnsupportedError(
        f"GGUF cannot hold what {quoted(folder)} changes in {site.name!r}: {problem}; "
        "pyllm can load the adapter's folder as it is"
    )


def _factors(site: Site, change: LowRank, rest: float) -> dict[str, StoredTensor]:
    left = change.left if math.isclose(rest, 1, rel_tol=1e-7) else change.left * np.float32(rest)
    pair = (left, change.right.T) if site.is_lookup else (change.right, left)
    names = (f"{site.name}.weight.lora_{letter}" for letter in "ab")
    return {name: StoredTensor.from_floats(name, values) for name, values in zip(names, pair, strict=True)}


def _holds(base: Checkpoint, name: str, copy: StoredTensor) -> bool:
    """Whether the embedding or the output matrix is this one, but for rounding."""
    stored = base.tensors.get(f"{name}.weight", base.tensors["token_embd.weight"])
    if stored.shape != copy.shape:
        return False
    data = [tensor.read() for tensor in (stored, copy)]
    for start in range(0, copy.shape[0], ROWS_AT_ONCE):
        ours, theirs = (
            _floats(tensor, rows[start : start + ROWS_AT_ONCE])
            for tensor, rows in zip((stored, copy), data, strict=True)
        )
        if not are_close(ours, theirs):
            return False
    return True


def _floats(tensor: StoredTensor, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    shape = (len(rows), tensor.shape[-1])
    return nn.recomputed(replace(tensor, shape=shape, load=lambda: rows), shape, np.asarray).to_float32()
