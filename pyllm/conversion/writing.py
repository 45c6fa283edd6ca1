"""Writes a model in the types that a recipe chooses, a tensor at a time."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._graph import Backend, supports_type
from pyllm.conversion.paths import check_output
from pyllm.conversion.plan import Choice, Options, Planner, Recipe
from pyllm.conversion.progress import advancing
from pyllm.errors import ModelFileError, ModelWarning, UnsupportedError
from pyllm.formats import StoredTensor, TensorType
from pyllm.formats.encoding import encode_tensor, require_finite
from pyllm.formats.files import some_of
from pyllm.formats.gguf_writer import lay_out, write_parts

_QUANTIZATION_VERSION = 2  # of the block formats


class Contents(NamedTuple):
    """What is to be written."""

    values: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]
    matrices: Sequence[StoredTensor]
    """Those whose type may change."""
    multiplied: Sequence[str]
    """The names of those that an importance matrix should know."""
    files: Sequence[Path]
    """Where it comes from."""


@dataclass(frozen=True)
class WrittenTensor:
    name: str
    shape: tuple[int, ...]
    source_type: str
    wanted_type: str
    type: str
    """It differs from `wanted_type` if the rows are not whole blocks of that."""
    nbytes: int


@dataclass(frozen=True)
class Written:
    """What `quantize` or `convert` wrote or, in a dry run, would write."""

    paths: list[Path]
    nbytes: int
    tensors: list[WrittenTensor] = field(repr=False)

    @property
    def bits_per_weight(self) -> float:
        """The average over all tensors, scales included."""
        return 8 * sum(each.nbytes for each in self.tensors) / sum(math.prod(each.shape) for each in self.tensors)


class Job:
    """Checks its options when it is made, so before any download."""

    def __init__(self, output: object, argument: str, mix: str | None, options: Options) -> None:
        self.recipe = Recipe.parse(argument, mix, options)
        self._output = arguments.file_path("output", output)
        split_size, threads = options.get("split_size"), options.get("threads")
        self._split_bytes = None if split_size is None else arguments.byte_count("split_size", split_size)
        self._is_dry = arguments.flag("dry_run", options.get("dry_run", False))
        self._progress = options.get("progress")
        self._backend = Backend(threads=0 if threads is None else arguments.integer("threads", threads, 1))
        if not self._is_dry:
            check_output(self._output, self.recipe.imatrix_files)

    def run(self, contents: Contents) -> Written:
        sources, planner = contents.tensors, Planner(self.recipe, contents.tensors, contents.matrices)
        planner.check_imatrix(contents.multiplied)
        values = {"general.file_type": 0, **contents.values, "general.quantization_version": _QUANTIZATION_VERSION}
        if self.recipe.imatrix:
            values = {key: value for key, value in values.items() if not key.startswith("quantize.imatrix.")}
            values |= self.recipe.imatrix._record()
        headers = lay_out(self._output, values, list(sources.values()), self._split_bytes)
        chosen = planner.choose(sum(len(part.header) for part in headers), self._backend, self._progress)
        choices = {name: chosen.get(name, Choice(tensor.type, tensor.type)) for name, tensor in sources.items()}
        if (file_type := planner.file_type({name: choice.type for name, choice in choices.items()})) is not None:
            values["general.file_type"] = file_type
        _warn_of_substitutes(choices)

        total, progress = sum(tensor.nbytes for tensor in sources.values()), False if self._is_dry else self._progress
        with advancing(progress, "Writing", total, in_bytes=True) as advance:
            tensors = [self._encoded(tensor, choices[name].type, planner, advance) for name, tensor in sources.items()]
            parts = lay_out(self._output, values, tensors, self._split_bytes)
            size = sum(part.nbytes for part in parts)
            if not self._is_dry:
                for part in parts:
                    check_output(part.path, [*contents.files, *self.recipe.imatrix_files], size)
                write_parts(parts)
        report = [
            WrittenTensor(name, new.shape, sources[name].type.name, choice.wanted.name, new.type.name, new.nbytes)
            for (name, choice), new in zip(choices.items(), tensors, strict=True)
        ]
        return Written([part.path for part in parts], size, report)

    def _encoded(
        self, source: StoredTensor, kind: TensorType, planner: Planner, advance: Callable[[int], None]
    ) -> StoredTensor:
        backend, is_known = self._backend, supports_type(source.type.code)
        if kind != source.type and not is_known:
            raise UnsupportedError(f"tensor {source.name!r} has the type {source.type}, which is not supported")

        def load() -> NDArray[np.uint8]:
            data = source.read()
            if is_known and source.nbytes:
                require_finite(backend, source, data)
            if kind == source.type:
                advance(data.nbytes)
                return data
            result = encode_tensor(
                backend, source, data, kind, planner.importance(source), lambda rows: advance(rows.nbytes)
            )
            if (row := backend.find_non_finite_row(result, kind.code, source.shape[-1])) is not None:
                raise ModelFileError(f"tensor {source.name!r} has values too large for {kind}, in row {row}")
            return result

        return replace(source, type=kind, load=load)


def _warn_of_substitutes(choices: Mapping[str, Choice]) -> None:
    groups: dict[Choice, list[str]] = {}
    for name, choice in choices.items():
        if choice.type != choice.wanted:
            groups.setdefault(choice, []).append(name)
    for (wanted, kind), names in groups.items():
        message = f"rows that are not whole blocks of {wanted} make {some_of(names)} fall back to {kind}"
        warnings.warn(message, ModelWarning, stacklevel=4)
