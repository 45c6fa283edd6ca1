"""`pyllm info`."""

import dataclasses
import math
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pyllm import formats
from pyllm._runtime import Cache
from pyllm.cli.devices import Devices
from pyllm.cli.options import AsJson, Memory, Source
from pyllm.cli.terminal import write, write_facts, write_json, write_table
from pyllm.engine.devices import DeviceRequest, format_bytes
from pyllm.engine.fitting import fit
from pyllm.engine.footprint import PAGE_TOKENS
from pyllm.engine.gpus import find_gpus
from pyllm.engine.network import Entry, Network
from pyllm.engine.opening import open_checkpoint
from pyllm.engine.options import ContextSettings, given
from pyllm.engine.placement import Placement, describe_placement
from pyllm.errors import ModelFileError, ModelWarning, OutOfMemoryError, UnsupportedError, printable
from pyllm.formats import Checkpoint, Metadata, StoredTensor
from pyllm.formats.safetensors import is_parallel, read_safetensors, weight_paths

_LONGEST_VALUE = 2000


def info(source: Source, memory: Memory, devices: Devices, as_json: AsJson = False) -> None:
    """Describe a model and where it would run, without loading its weights."""
    options, request = given(memory.options), DeviceRequest.parse(**devices.options)
    source.import_plugins()
    path = formats.resolve(source.name)
    problem = cache = placement = None
    try:
        checkpoint = open_checkpoint(path, overrides=source.overrides)
    except UnsupportedError as error:
        if not path.is_dir() or source.overrides:
            raise
        checkpoint, problem = _foreign_folder(path), str(error)
    if not checkpoint.tensors:
        problem = "the file has no weights"
    try:
        if not problem:
            network = Network(checkpoint)
            cache = _cache(network, options)
            placement = _placement(network, options, request)
    except (ModelFileError, OutOfMemoryError, UnsupportedError) as error:
        problem = str(error)

    keys = checkpoint.metadata
    architecture = keys.string("general.architecture", None)
    hyperparameters = keys.scoped(f"{architecture}.").items()
    types = sorted({tensor.type.name for tensor in checkpoint.tensors.values()})
    report = {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "name": keys.string("general.name", None),
        "architecture": architecture,
        "problem": problem,
        "file_bytes": checkpoint.file_bytes,
        **_totals(checkpoint.tensors.values()),
        "vocabulary_size": _vocabulary_size(checkpoint),
        "cache": cache,
        "placement": placement and dataclasses.asdict(placement),
        "hyperparameters": {key: _plain(value) for key, value in hyperparameters},
        "tensor_types": {
            name: _totals([tensor for tensor in checkpoint.tensors.values() if tensor.type.name == name])
            for name in types
        },
    }
    if as_json:
        write_json(report)
    else:
        _show(report, placement)


def _foreign_folder(folder: Path) -> Checkpoint:
    """A folder that has no translation to GGUF's names, under its own."""
    config = formats.read_config(folder)
    kind = config["model_type"]
    keys = {f"{kind}.{key}": value for key, value in config.items() if isinstance(value, int | float | str)}
    paths = weight_paths(folder)
    # Only a family's table knows along which axis a tensor was cut, but any axis gives the same totals.
    axis = 0 if any(is_parallel(path.name) for path in paths) else None
    tensors = read_safetensors(paths, split_axis=lambda _: axis)
    metadata = Metadata({"general.architecture": kind, **keys})
    return Checkpoint(folder, "safetensors", metadata, tensors, sum(path.stat().st_size for path in paths))


def _cache(network: Network, options: Mapping[str, Any]) -> dict[str, Any]:
    settings = ContextSettings.parse(options, network.config.context_length)
    graph = network.trace(settings, Entry(logits=network.has_logits)).batch.graph
    cache = Cache(graph, settings.kv_type.codes, settings.cache_bytes)
    return {
        "type": settings.kv_type.name,
        # The sliding windows in use are longer than a page.
        "bytes_per_token": (cache.bytes_for(PAGE_TOKENS + 1) - cache.bytes_for(1)) // PAGE_TOKENS,
        "tokens": settings.n_ctx,
        "bytes": cache.bytes_for(settings.n_ctx),
    }


def _placement(network: Network, options: Mapping[str, Any], request: DeviceRequest) -> Placement:
    gpus = find_gpus(request)
    fitted = fit(network, options, request, gpus)
    for message in (*gpus.warnings, *fitted.warnings):
        warnings.warn(message, ModelWarning, stacklevel=1)
    return describe_placement(network, ContextSettings.parse(options, network.config.context_length), fitted.reason)


def _totals(tensors: Collection[StoredTensor]) -> dict[str, Any]:
    parameters, stored = sum(math.prod(tensor.shape) for tensor in tensors), sum(tensor.nbytes for tensor in tensors)
    bits = 8 * stored / parameters if parameters else None
    return {"tensors": len(tensors), "parameters": parameters, "weight_bytes": stored, "bits_per_weight": bits}


def _vocabulary_size(checkpoint: Checkpoint) -> int | None:
    if embedding := checkpoint.tensors.get("token_embd.weight"):
        return embedding.shape[0]
    return len(checkpoint.metadata.strings("tokenizer.ggml.tokens", [])) or None


def _plain(value: Any) -> Any:
    """A metadata value as JSON can hold it."""
    if isinstance(value, float):
        # Files hold 32 bits, so 1e-05 would otherwise be shown as 9.999999747378752e-06.
        shortest = float(str(np.float32(value))) if abs(value) < 1e38 else value
        return shortest if math.isfinite(value) else str(value)
    if isinstance(value, int | str):
        return value
    return [_plain(entry) for entry in (value.tolist() if isinstance(value, np.ndarray) else value)]


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (--json shows it all)"


def _show(report: Mapping[str, Any], placement: Placement | None) -> None:
    facts = {name: report[name] for name in ("name", "architecture", "path")}
    facts["file"] = f"{format_bytes(report['file_bytes'])}, {report['format']}"
    if report["parameters"]:
        facts |= {"parameters": f"{report['parameters']:,}", "bits per weight": f"{report['bits_per_weight']:.2f}"}
    if report["vocabulary_size"]:
        facts["vocabulary"] = f"{report['vocabulary_size']:,} tokens"
    if cache := report["cache"]:
        full = f"{format_bytes(cache['bytes'])} for {cache['tokens']:,} tokens"
        facts["cache"] = f"{format_bytes(cache['bytes_per_token'])} per token, {full}, in {cache['type']}"
    write_facts(facts | {"cannot run": report["problem"]})
    if placement:
        write(printable(f"\n{placement}\n"))
    if report["hyperparameters"]:
        write("\n")
        write_facts({key: _clipped(str(value)) for key, value in report["hyperparameters"].items()})
    if report["tensor_types"]:
        write("\n")
        rows = [
            (name, str(totals["tensors"]), f"{totals['parameters']:,}", format_bytes(totals["weight_bytes"]))
            for name, totals in report["tensor_types"].items()
        ]
        write_table(rows, header=("type", "tensors", "parameters", "size"))
