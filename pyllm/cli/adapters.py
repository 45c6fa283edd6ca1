"""The options that name LoRA adapters and control vectors."""

import math
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from pyllm import Adapter, Model
from pyllm.cli.inputs import exists
from pyllm.errors import ArgumentError


@dataclass(frozen=True)
class Adapters:
    """Which LoRA adapters and control vectors to use."""

    lora: Annotated[
        list[str] | None, Option(metavar="ADAPTER,...", help="A GGUF adapter, a PEFT folder or org/repo. Repeatable.")
    ] = None
    lora_scaled: Annotated[
        list[str] | None, Option(metavar="ADAPTER:SCALE,...", help="The same, at another scale than 1.")
    ] = None
    control_vector: Annotated[
        list[str] | None, Option(metavar="FILE,...", help="A GGUF file of directions to steer by. Repeatable.")
    ] = None
    control_vector_scaled: Annotated[
        list[str] | None, Option(metavar="FILE:SCALE,...", help="The same, at another scale than 1.")
    ] = None
    control_vector_layer_range: Annotated[
        tuple[int, int] | None, Option(metavar="FIRST LAST", help="Steer only after these blocks.")
    ] = None

    def __post_init__(self) -> None:
        self._loras()  # A slip should not wait for the model to load.
        if not self._vectors() and self.control_vector_layer_range:
            raise ArgumentError("--control-vector-layer-range would have no effect without a control vector")

    def load(self, model: Model) -> list[Adapter]:
        bounds = self.control_vector_layer_range
        layers = range(bounds[0], bounds[1] + 1) if bounds else None
        adapters = [model.load_lora(name, scale) for name, scale in self._loras()]
        return adapters + [model.load_control_vector(name, scale, layers=layers) for name, scale in self._vectors()]

    def _loras(self) -> list[tuple[str, float]]:
        return with_scales("--lora-scaled", self.lora, self.lora_scaled)

    def _vectors(self) -> list[tuple[str, float]]:
        return with_scales("--control-vector-scaled", self.control_vector, self.control_vector_scaled)


def with_scales(option: str, plain: list[str] | None, scaled: list[str] | None) -> list[tuple[str, float]]:
    found = [(name, 1.0) for name in _items(plain)]
    for item in _items(scaled):
        name, _, text = item.rpartition(":")
        try:
            scale = float(text)
        except ValueError:
            scale = math.nan
        if not name or not math.isfinite(scale):
            raise ArgumentError(f"{option} takes ADAPTER:SCALE, not {item!r}")
        found.append((name, scale))
    return found


def _items(values: list[str] | None) -> list[str]:
    """Commas separate them, unless they are in the name of a file."""
    items = []
    for value in values or []:
        is_whole = any(map(exists, (value, value.rpartition(":")[0])))
        items += [value] if is_whole else value.split(",")
    return items
