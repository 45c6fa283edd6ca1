"""An adapter as the PEFT library saves it, brought to GGUF's conventions by the table of its base model's family."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import Error, ModelFileError, UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.config import typed
from pyllm.formats.files import quoted, read_json
from pyllm.formats.low_rank import LowRank, Site
from pyllm.formats.metadata import Metadata
from pyllm.formats.module_patterns import ModulePatterns
from pyllm.formats.safetensors import read_safetensors
from pyllm.formats.table import HuggingFaceTable

PICKLED_ADAPTER = (
    "holds a pickled adapter; loading a pickle can run code, so convert it to safetensors first, with peft: "
    "AutoPeftModel.from_pretrained(folder).save_pretrained(new_folder)"
)

_PREFIX = "base_model.model."
# The adapter's own name, such as "default", is there if the state was saved without the library's help.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<lookup>embedding_)?(?P<letter>[AB])(\.(?!bias$)[\w-]+)?(\.weight)?")

# The library has a "use_" switch or a "_config" for each of its variants, so new ones are refused too.
_VARIANT = re.compile(
    r"use_\w+|\w+_config|modules_to_save|trainable_token_indices|layer_replication|lora_bias|alora_invocation_tokens"
)
_HARMLESS = {"use_rslora", "runtime_config", "megatron_config", "eva_config", "velora_config"}
# The other ways to start take something out of the base model's weights, or round them.
_PLAIN_STARTS = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}

_Key = tuple[Site, int | None]
"""A layer and, for one of its experts alone, which."""


class PeftFolder:
    def __init__(self, folder: Path, table: HuggingFaceTable, keys: Metadata) -> None:
        self._where, self._table, self._keys = quoted(folder), table, keys
        path, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        if not path.exists():
            raise ModelFileError(f"{self._where} is not an adapter: it has no {path.name}")
        self._given = read_json(path)
        self._config = typed(self._given, path)
        self.skipped: set[str] = set()
        """The adapted modules that belong to a part which is not run, such as a vision tower."""
        self._refuse_variants()
        self._patterns = {
            key: ModulePatterns(self._given.get(key) or {}, f"the {key!r} of {self._where}")
            for key in ("rank_pattern", "alpha_pattern")
        }
        if not weights.exists() and weights.with_suffix(".bin").exists():
            raise UnsupportedError(f"{self._where} {PICKLED_ADAPTER}")

        self.copies: dict[str, StoredTensor] = {}
        """The library saves the base model's embedding and output matrix whole, if either is adapted."""
        self._pairs: dict[tuple[str, bool], dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in read_safetensors([weights], mmap=False).items():
            match = _FACTOR.fullmatch(name.removeprefix(_PREFIX))
            module = match["module"] if match else name.removeprefix(_PREFIX).rpartition(".")[0]
            if table.drops(f"{module}.weight"):
                self.skipped.add(module)
            elif match:
                pair = self._pairs[match["module"], bool(match["lookup"])]
                if pair.setdefault(match["letter"], tensor) is not tensor:
                    raise ModelFileError(f"{self._where} holds several adapters for {match['module']!r}")
            else:
                self.copies[self._copied_layer(tensor)] = tensor

    def changes(self, check: Callable[[Site, LowRank], object]) -> dict[Site, LowRank]:
        """The change to each layer. `check` raises if one does not fit the model."""
        found: dict[Site, dict[int | None, LowRank]] = defaultdict(dict)
        for (module, is_lookup), pair in self._pairs.items():
            for letter in {"A", "B"} - pair.keys():
                raise ModelFileError(f"{self._where} lacks the factor {letter} of {module!r}")
            a, b = pair["A"].to_float32(), pair["B"].to_float32()
            if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not a.size or not b.size:
                raise ModelFileError(
                    f"the factors of {module!r} in {self._where} are not two matrices of one rank: "
                    f"{list(a.shape)} and {list(b.shape)}"
                )
            for (site, expert), change in self._module_changes(module, is_lookup, a, b, check).items():
                if found[site].setdefault(expert, change) is not change:
                    raise ModelFileError(f"{self._where} changes {site.name!r} twice, once as {module!r}")
        return {site: self._joined(site, parts) for site, parts in found.items()}

    def _refuse_variants(self) -> None:
        if (kind := self._config.string("peft_type", "LORA")) != "LORA":
            raise UnsupportedError(f"{self._where} has the 'peft_type' {kind!r}, and only 'LORA' is supported")
        if str(start := self._config.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
            raise UnsupportedError(
                f"{self._where} sets 'init_lora_weights' to {start!r}, which changes the base model's weights too; "
                "convert it to a plain LoRA first"
            )
        saved = [
            name for name in self._config.strings("modules_to_save", []) if not self._table.drops(f"{name}.weight")
        ]
        for key, value in (self._given | {"modules_to_save": saved}).items():
            if value and _VARIANT.fullmatch(key) and key not in _HARMLESS:
                raise UnsupportedError(f"{self._where} sets {key!r}, which is not supported")

    def _copied_layer(self, tensor: StoredTensor) -> str:
        name = tensor.name.removeprefix(_PREFIX).replace(".base_layer.", ".")
        if name.endswith(".bias"):
            raise UnsupportedError(f"{self._where} has the trained bias {tensor.name!r}, which is not supported")
        converted = list(self._table.convert_one(name, tensor, self._keys)[0])
        if converted not in (["token_embd.weight"], ["output.weight"]):
            raise UnsupportedError(f"{self._where} has the tensor {tensor.name!r}, which is not a LoRA factor")
        return converted[0].removesuffix(".weight")

    def _module_changes(
        self,
        module: str,
        is_lookup: bool,
        a: NDArray[np.float32],
        b: NDArray[np.float32],
        check: Callable[[Site, LowRank], object],
    ) -> dict[_Key, LowRank]:
        """The file does not say which of a module's parameters the factors belong to. Their shapes do."""
        readings, errors = [], []
        for name, label in self._parameters(re.sub(r"(\.base_layer)+$", "", module)).items():
            try:
                change = self._change(label, a, b, may_be_stack=label == name)
                reading = self._converted(name, change, is_lookup)
                for (site, expert), part in reading.items():
                    if expert is None:
                        check(site, part)
                readings += [reading] if reading else []
            except Error as error:
                errors.append(error)
        if len(readings) > 1:
            raise UnsupportedError(f"the factors of {module!r} in {self._where} fit several 'target_parameters'")
        if readings:
            return readings[0]
        if errors:
            raise errors[0]
        if not self._table.lists(f"{module}.weight"):
            raise ModelFileError(
                f"{self._where} was made for another base model: "
                f"it changes {module!r}, and the {self._table.architecture} model has no such layer"
            )
        self.skipped.add(module)  # Its rule drops it for this model, as with the pooler of a BERT that only embeds.
        return {}

    def _parameters(self, module: str) -> dict[str, str]:
        """Those that an adapter of a module may be for, each with its name in the patterns of the configuration."""
        targets = self._config.strings("target_parameters", [])
        names = {f"{module}.{target.rpartition('.')[2]}" for target in targets}
        chosen = sorted(name for name in names if any(f".{name}".endswith(f".{target}") for target in targets))
        return {f"{module}.weight": module} | {name: name for name in chosen}

    def _change(self, label: str, a: NDArray[np.float32], b: NDArray[np.float32], may_be_stack: bool) -> LowRank:
        rank = self._setting("r", "rank_pattern", label).integer("r", 8)
        alpha = self._setting("lora_alpha", "alpha_pattern", label).number("lora_alpha", 8)
        if rank < 1 or len(a) % rank or (len(a) > rank and not may_be_stack):
            raise ModelFileError(f"{label!r} has the rank {len(a)} in {self._where}, but its 'r' is {rank}")
        if len(a) > rank:
            # The experts are outermost in A's rows, and innermost in B's columns.
            a, b = a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1)
        return LowRank(b, a, alpha / (math.sqrt(rank) if self._config.flag("use_rslora", False) else rank))

    def _setting(self, key: str, patterns_key: str, label: str) -> Metadata:
        """The configuration, with the value of the first pattern that matches in place of `key`'s."""
        patterns = self._patterns[patterns_key]
        for value in patterns.values_for(label):
            return Metadata({key: value}, patterns.origin)
        return self._config

    def _converted(self, name: str, change: LowRank, is_lookup: bool) -> dict[_Key, LowRank]:
        """A always takes the inputs, also where the checkpoint has them as rows and the table undoes that.

        "fan_in_fan_out" cannot tell which, since it is one flag for layers of both kinds.
        """
        if is_lookup:
            return dict(self._through_table(name, change.transposed(), is_lookup))
        failure = None
        for stored in (change, change.transposed()):
            try:
                results = dict(self._through_table(name, stored, is_lookup))
                if not results or not all(result.is_transposed for result in results.values()):
                    return results
            except Error as error:
                failure = failure or error
        raise failure or UnsupportedError(f"{name!r} of {self._where} is not a matrix that can be adapted")

    def _through_table(self, name: str, change: LowRank, is_lookup: bool) -> Iterator[tuple[_Key, LowRank]]:
        try:
            converted, expert = self._table.convert_one(name, change.as_tensor(name), self._keys)
        except ModelFileError as error:
            raise ModelFileError(f"{self._where} was made for another base model: {error}") from None
        for target, tensor in converted.items():
            if (result := LowRank.of(tensor)) is None:
                raise UnsupportedError(f"{name!r} of {self._where} cannot be adapted: its values change as they load")
            yield (Site(target.removesuffix(".weight"), is_lookup), expert), result

    def _joined(self, site: Site, parts: Mapping[int | None, LowRank]) -> LowRank:
        if list(parts) == [None]:
            return parts[None]
        experts = {place: part for place, part in parts.items() if place is not None}
        count = self._keys.integer("expert_count", 0)
        if max(experts) >= count:
            raise ModelFileError(
                f"{self._where} was made for another base model: "
                f"it changes expert {max(experts)} of {site.name!r}, and the model has {count}"
            )
        if len(experts) < len(parts) or len({part.shape for part in experts.values()}) > 1:
            raise ModelFileError(f"the experts of {site.name!r} in {self._where} differ in shape")
        return LowRank.stacked(experts, count)
