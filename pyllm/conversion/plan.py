"""Decides the type of every tensor of a file, and refuses what would make a bad one."""

import fnmatch
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._graph import Backend
from pyllm.conversion import budget
from pyllm.conversion.progress import Progress, advancing
from pyllm.errors import ArgumentError, ModelFileError, ModelWarning
from pyllm.formats import TENSOR_TYPES, StoredTensor, TensorType
from pyllm.formats.encoding import can_write
from pyllm.formats.files import StrPath
from pyllm.formats.imatrix import Imatrix, same_inputs
from pyllm.formats.mixes import MIXES, Mix, block_of, fitting_type, is_expert, named_mix, wanted_types, why_not_written


class Options(TypedDict, total=False):
    """What `quantize` and `convert` both take."""

    size: int | str | None
    """In place of a mix: the most bytes for the file, such as "900M"."""
    imatrix: Imatrix | StrPath | None
    """An importance matrix, or its file."""
    tensor_types: Mapping[str, str] | None
    """Types by shell-style patterns of tensor names, such as `{"*attn_v*": "q8_0"}`. The first that matches counts."""
    allow_requantize: bool
    """Permits quantizing what is quantized already, which adds error to error."""
    allow_no_imatrix: bool
    """Permits types of under 3 bits without an importance matrix."""
    split_size: int | str | None
    """The most bytes of tensors in one file, such as "4G"."""
    threads: int | None
    dry_run: bool
    """Report what would be written, and write nothing."""
    progress: Progress
    """False for no bar, or a function of the bytes done and the total, which can return False to cancel."""


class Choice(NamedTuple):
    wanted: TensorType
    type: TensorType
    """It differs if the rows are not whole blocks of the wanted one."""


@dataclass(frozen=True)
class Recipe:
    """The checked options that bear on types."""

    mix: Mix | None
    size: int | None
    imatrix: Imatrix | None
    imatrix_files: Sequence[Path]
    overrides: Mapping[str, TensorType]
    allow_requantize: bool
    allow_no_imatrix: bool

    @staticmethod
    def parse(argument: str, mix: str | None, options: Options) -> "Recipe":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise ArgumentError(f"there is no option {min(unknown)!r}; there are {', '.join(Options.__annotations__)}")
        size, imatrix, overrides = options.get("size"), options.get("imatrix"), options.get("tensor_types") or {}
        if mix is not None and size is not None:
            raise ArgumentError(f"give either {argument} or size, not both")
        if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
            raise ArgumentError("tensor_types must map patterns of tensor names to types")
        files = [] if imatrix is None or isinstance(imatrix, Imatrix) else [arguments.file_path("imatrix", imatrix)]
        return Recipe(
            None if mix is None else named_mix(argument, mix),
            None if size is None else arguments.byte_count("size", size),
            Imatrix.load(imatrix) if isinstance(imatrix, str | os.PathLike) else imatrix,
            files,
            {pattern: _writable(name) for pattern, name in overrides.items()},
            arguments.flag("allow_requantize", options.get("allow_requantize", False)),
            arguments.flag("allow_no_imatrix", options.get("allow_no_imatrix", False)),
        )


class Planner:
    def __init__(self, recipe: Recipe, tensors: Mapping[str, StoredTensor], matrices: Sequence[StoredTensor]) -> None:
        self._recipe, self._tensors, self._matrices = recipe, tensors, matrices
        self._overridden = self._overrides()
        self._uncovered: list[str] = []
        """The blocks' matrices that the importance matrix knows nothing about."""

    def importance(self, tensor: StoredTensor) -> NDArray[np.float32] | None:
        return self._recipe.imatrix._importance(tensor) if self._recipe.imatrix else None

    def check_imatrix(self, used: Sequence[str]) -> None:
        """`used` are the matrices that the architecture multiplies with."""
        if (imatrix := self._recipe.imatrix) is None:
            return
        problem = "the importance matrix was made for another model"
        for name in imatrix.entries:
            if forms := [each for each in same_inputs(name) if each in self._tensors]:
                self.importance(self._tensors[forms[0]])
            elif not self._has_other_form(name):
                raise ModelFileError(f"{problem}: it has an entry for tensor {name!r}, which this one lacks")
        # Single matrices may be missing, as llama.cpp's earlier format leaves out experts that were not all reached.
        covered = {None, *map(block_of, imatrix.entries)}
        if missing := [name for name in used if block_of(name) not in covered]:
            raise ModelFileError(f"{problem}: it has nothing for tensor {missing[0]!r}, or for the rest of its block")
        for name in used:
            importance = self.importance(self._tensors[name])
            if block_of(name) is not None and (importance is None or not importance.any()):
                self._uncovered.append(name)

    def choose(self, header_bytes: int, backend: Backend, progress: Progress) -> dict[str, Choice]:
        recipe = self._recipe
        wanted = wanted_types(recipe.mix, self._matrices) if recipe.mix else {}
        if recipe.size is not None:
            self._check_sources([matrix for matrix in self._matrices if matrix.name not in self._overridden])
            wanted = self._fitted(recipe.size - header_bytes, backend, progress)
        wanted |= self._overridden
        choices = {name: Choice(kind, fitting_type(kind, self._tensors[name])) for name, kind in wanted.items()}
        changed = {name: choice.type for name, choice in choices.items() if choice.type != self._tensors[name].type}
        self._check_sources([self._tensors[name] for name, kind in changed.items() if kind.block_size > 1])
        if low := [name for name, kind in changed.items() if kind.bits < 3 and not self._may_use_two_bits(name)]:
            raise ArgumentError(
                f"{changed[low[0]]}, for tensor {low[0]!r}, loses much without an importance matrix; "
                "give one that covers it, or allow_no_imatrix=True (--allow-no-imatrix)"
            )
        quantized = [name for name, kind in changed.items() if kind.block_size > 1]
        if recipe.imatrix and not quantized:
            cause = "the model fits that size as it is" if recipe.size else "nothing is being quantized"
            raise ArgumentError(f"imatrix would have no effect, since {cause}")
        self._warn_of_gaps(quantized)
        return choices

    def file_type(self, types: Mapping[str, TensorType]) -> int | None:
        """The mix's number, or else that of the type that most weights have."""
        if self._recipe.mix:
            return self._recipe.mix.file_type
        counts = Counter[str]()
        for name, kind in types.items():
            counts[kind.name] += math.prod(self._tensors[name].shape)
        commonest = counts.most_common(1)[0][0]
        return next((mix.file_type for mix in MIXES.values() if mix.base == commonest), None)

    def _may_use_two_bits(self, name: str) -> bool:
        return self._recipe.allow_no_imatrix or (self._recipe.imatrix is not None and name not in self._uncovered)

    def _has_other_form(self, name: str) -> bool:
        """A tied model lacks an output matrix, and DeepSeek's files hold their latent projections whole or by head."""
        latent = [re.sub(r"attn_(kv|k|v)_b", f"attn_{part}_b", name) for part in ("kv", "k")]
        return name == "output.weight" or any(each in self._tensors for each in latent)

    def _warn_of_gaps(self, quantized: Sequence[str]) -> None:
        gaps = {name: "all" for name in quantized if name in self._uncovered}
        for name in quantized:
            importance = self.importance(self._tensors[name]) if is_expert(name) and name not in gaps else None
            if importance is not None and (missed := int((~importance.any(axis=1)).sum())):
                gaps[name] = f"{missed} experts"
        if gaps:
            (name, part), more = next(iter(gaps.items())), f", and has gaps in {len(gaps) - 1} more" * (len(gaps) > 1)
            warnings.warn(f"the importance matrix has nothing for {part} of {name!r}{more}", ModelWarning, stacklevel=5)

    def _overrides(self) -> dict[str, TensorType]:
        chosen: dict[str, TensorType] = {}
        for pattern, kind in self._recipe.overrides.items():
            is_tied = pattern.removesuffix(".weight") == "output" and "output.weight" not in self._tensors
            meant = "token_embd" if is_tied else pattern
            if not (names := [matrix.name for matrix in self._matrices if _matches(matrix.name, meant)]):
                raise ArgumentError(f"no matrix that can be quantized has a name that matches {pattern!r}")
            chosen = dict.fromkeys(names, kind) | chosen
        return chosen

    def _check_sources(self, tensors: Sequence[StoredTensor]) -> None:
        if not self._recipe.allow_requantize and (quantized := [each for each in tensors if each.type.block_size > 1]):
            raise ArgumentError(
                f"tensor {quantized[0].name!r} is {quantized[0].type} already, and quantizing it again adds error to "
                "error; start from the unquantized model, or give allow_requantize=True (--allow-requantize)"
            )

    def _fitted(self, size: int, backend: Backend, progress: Progress) -> dict[str, TensorType]:
        free = [matrix for matrix in self._matrices if matrix.name not in self._overridden]
        kinds = {matrix.name: budget.candidates(matrix, self._may_use_two_bits(matrix.name)) for matrix in free}
        room = size - sum(
            budget.stored_bytes(tensor, fitting_type(self._overridden.get(name, tensor.type), tensor))
            for name, tensor in self._tensors.items()
            if name not in kinds
        )
        if (lack := sum(budget.stored_bytes(matrix, kinds[matrix.name][0]) for matrix in free) - room) > 0:
            hint = "" if all(map(self._may_use_two_bits, kinds)) else " without an importance matrix"
            raise ArgumentError(
                f"the smallest that this model can be{hint} is {(self._recipe.size or 0) + lack:,} bytes"
            )

        names, options = {matrix.name for matrix in self._matrices}, {}
        blocks = len({block_of(name) for name in names} - {None})
        with advancing(progress, "Measuring", sum(matrix.nbytes for matrix in free), in_bytes=True) as advance:
            for matrix in free:
                own, importance = kinds[matrix.name], self.importance(matrix)
                harm = budget.harm_of(matrix.name, names, blocks, importance is not None)
                options[matrix.name] = [
                    budget.Option(budget.stored_bytes(matrix, kind), harm * error, kind)
                    for kind, error in zip(own, budget.measure(backend, matrix, own, importance), strict=True)
                ]
                advance(matrix.nbytes)
        return budget.allocate(options, room)


def _matches(name: str, pattern: str) -> bool:
    """Whole parts of a name do too, as "attn_v" and "blk.0"."""
    return any(fnmatch.fnmatchcase(f".{name}.", form) for form in (f".{pattern}.", f"*.{pattern}.*"))


def _writable(name: object) -> TensorType:
    kinds = {kind.name: kind for kind in TENSOR_TYPES.values() if can_write(kind)}
    if (spelled := str(name).upper()) not in kinds:
        raise ArgumentError(
            f"a tensor's type must be one of {', '.join(kinds)}, not {name!r}{why_not_written(spelled)}"
        )
    return kinds[spelled]
