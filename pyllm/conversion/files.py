"""`pyllm.quantize` and `pyllm.convert`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from pyllm import arguments, formats
from pyllm.conversion.exporting import exported, typed_override, without_projections
from pyllm.conversion.lora import adapter_contents
from pyllm.conversion.paths import files_of
from pyllm.conversion.plan import Options
from pyllm.conversion.writing import Contents, Job, Written
from pyllm.engine.network import Network
from pyllm.engine.opening import check_config, open_checkpoint
from pyllm.engine.quantization import quantizable
from pyllm.errors import ArgumentError
from pyllm.formats import Checkpoint, Metadata
from pyllm.formats.files import StrPath, quoted
from pyllm.formats.hub import has_safetensors_model
from pyllm.text import load_tokenizer

_DERIVED = re.compile(r"general\.(file_type|quantization_version|alignment)|split\..*")


def convert(
    source: StrPath,
    output: StrPath,
    quantize: str | None = None,
    *,
    base: StrPath | None = None,
    dense: bool = True,
    overrides: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Written:
    """Write a Hugging Face model, or a PEFT adapter, as a GGUF file. A setting that GGUF cannot hold is an error.

    Args:
        source: A folder or a hub name. A GGUF file is written again, as for splitting it or changing its metadata.
        quantize: A mix, such as "f16", "bf16" or "q4_k_m". By default, matrices keep their stored type.
        base: An adapter's base model, in any form that `load` takes. By default it is the one that the adapter names.
        dense: Whether to keep the projections that follow the pooling of an embedding model, as in EmbeddingGemma.
        overrides: Metadata values to replace or add, by GGUF key.
        options: Those of `pyllm.quantize`, such as `split_size`, `imatrix`, `dry_run` and `progress`.
    """
    job = Job(output, "quantize", quantize, options)
    dense, overrides = arguments.flag("dense", dense), _checked(overrides)
    path = _resolve(source, wants_adapter=base is not None)
    if _is_adapter(path, wants_adapter=base is not None):
        return job.run(adapter_contents(path, base, overrides))
    if base is not None:
        raise ArgumentError(f"base is for a PEFT adapter, and {quoted(path)} has no adapter_config.json")
    checkpoint = open_checkpoint(path)
    return job.run(_contents(checkpoint if dense else without_projections(checkpoint), overrides))


def quantize(
    source: StrPath,
    output: StrPath,
    mix: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Written:
    """Write a model as a quantized GGUF file.

    Args:
        source: A GGUF file, or a Hugging Face folder or hub name, which is converted on the way.
        mix: A name such as "Q4_K_M". Either this, `size` or `tensor_types` is needed.
        overrides: Metadata values to replace or add, by GGUF key.
        options: `size`, `imatrix`, `tensor_types`, `allow_requantize`, `allow_no_imatrix`, `split_size`, `threads`,
            `dry_run` and `progress`.
    """
    job = Job(output, "mix", mix, options)
    if not (job.recipe.mix or job.recipe.size or job.recipe.overrides):
        raise ArgumentError('name a mix such as "Q4_K_M", or a size')
    overrides, path = _checked(overrides), _resolve(source, wants_adapter=False)
    if _is_adapter(path, wants_adapter=False):
        raise _adapter_error(path)
    return job.run(_contents(open_checkpoint(path), overrides))


def _checked(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    values = dict(Metadata({}).overridden({} if overrides is None else overrides).items())
    if derived := [key for key in values if _DERIVED.fullmatch(key)]:
        raise ArgumentError(f"{derived[0]!r} follows from how the file is written, and cannot be overridden")
    return values


def _resolve(source: StrPath, *, wants_adapter: bool) -> Path:
    # An adapter's folder may also hold a GGUF file, such as an earlier result, which `resolve` would take for a model.
    if isinstance(source, str | os.PathLike) and source:
        folder = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if _is_adapter(folder, wants_adapter=wants_adapter):
            return folder
    return formats.resolve(source, adapter=wants_adapter or None, check=check_config)


def _is_adapter(path: Path, *, wants_adapter: bool) -> bool:
    """A folder with both a model and an adapter stands for the model, unless a base is named."""
    try:
        names = [entry.name for entry in path.iterdir()]
    except (OSError, ValueError):
        return False
    return "adapter_config.json" in names and (wants_adapter or not has_safetensors_model(names))


def _contents(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Contents:
    if checkpoint.format == "gguf":
        if checkpoint.metadata.string("general.type", "model") == "adapter":
            raise _adapter_error(checkpoint.path)
        known = checkpoint.metadata
        typed = {key: value if key in known else typed_override(key, value) for key, value in overrides.items()}
        checkpoint = replace(checkpoint, metadata=known.overridden(typed))
        if any(key.startswith("tokenizer.") for key in overrides):
            load_tokenizer(checkpoint.path, checkpoint.metadata)
    else:
        from pyllm.text.to_gguf import with_vocabulary

        checkpoint = exported(checkpoint, overrides)
        rows = checkpoint.tensors["token_embd.weight"].shape[0]
        checkpoint = replace(checkpoint, metadata=with_vocabulary(checkpoint.metadata, checkpoint.path, rows))
    weights = Network(checkpoint).weights
    matrices = quantizable(checkpoint.tensors, weights)
    multiplied = [
        each.name for each in matrices if each.name in weights.claims and weights.claims[each.name].is_multiplied
    ]
    new_keys = {
        key: checkpoint.metadata.as_read(key)
        for key in overrides
        if key not in checkpoint.key_types and key in checkpoint.metadata
    }
    values = checkpoint.typed_values() | new_keys
    return Contents(values, checkpoint.tensors, matrices, multiplied, files_of(checkpoint))


def _adapter_error(path: Path) -> ArgumentError:
    return ArgumentError(f"{quoted(path)} is an adapter; `convert` with quantize= writes one from its PEFT folder")
