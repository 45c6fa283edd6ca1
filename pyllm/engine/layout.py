"""A model as a stack of layers, and the device of each of its matrices."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyllm import nn
from pyllm._graph import CPU
from pyllm.engine.devices import Override
from pyllm.errors import ArgumentError
from pyllm.formats.mixes import is_expert

INPUT, OUTPUT = "input", "output"

_BLOCK = re.compile(r".+?\.[0-9]+(?=\.)")


@dataclass(frozen=True)
class Layout:
    """The device of each matrix and table, by layer and name."""

    layers: dict[str, dict[str, int]]
    homes: dict[str, int]
    """Where each layer runs, but for its matrices that are elsewhere."""

    @property
    def tensors(self) -> dict[str, int]:
        return {name: device for layer in self.layers.values() for name, device in layer.items()}

    @property
    def devices(self) -> set[int]:
        return set(self.tensors.values())

    @property
    def gpus(self) -> list[int]:
        return sorted(self.devices - {CPU})


class Stack:
    """Sorts a model's matrices into layers: its numbered blocks, and then the output.

    Those that the architecture asks for before any block are the input, which is not counted, and follows the first.
    """

    def __init__(self, weights: nn.Weights, overrides: Sequence[Override] = ()) -> None:
        self._claims, self._ties = weights.placeable(), dict(weights.ties)
        self._tables = {name for name, claim in self._claims.items() if claim.is_table and name not in self._ties}
        self._input: list[str] = []
        self.layers: dict[str, list[str]] = {}
        last = []
        for name in self._claims:
            if block := _BLOCK.match(name):
                self.layers.setdefault(block[0], []).append(name)
            elif self.layers or name.startswith("output."):
                last.append(name)
            else:
                self._input.append(name)
        if last or not self.layers:
            self.layers[OUTPUT] = last

        self._pinned: dict[str, int] = {}
        for override in reversed(overrides):  # The first that matches wins.
            self._pinned |= dict.fromkeys(self._matched(override, weights), override.device)
        experts = (list(filter(is_expert, names)) for names in self.layers.values())
        self.experts = [names for names in experts if not self._pinned.keys() >= set(names)]
        """For each layer that has experts which are free to move, their matrices."""

    def layout(self, gpus: Sequence[int] = (), *, spares_tables: bool = False, spared_experts: int = 0) -> Layout:
        """With the last layers on `gpus`, one each, and the rest on the CPU.

        Args:
            spares_tables: Tables that are only looked up stay on the CPU, where they cost a step next to nothing.
            spared_experts: So do the experts of this many layers, from the first on.
        """
        devices = [CPU] * (len(self.layers) - len(gpus)) + list(gpus)
        homes = dict(zip([INPUT, *self.layers], [devices[0], *devices], strict=True))
        members = {INPUT: self._input, **self.layers}
        placed = {name: homes[layer] for layer, names in members.items() for name in names}
        placed |= {name: CPU for names in self.experts[:spared_experts] for name in names}
        if spares_tables:
            shared = {table for name, table in self._ties.items() if self._pinned.get(name, placed[name]) == devices[0]}
            placed |= dict.fromkeys(self._tables - shared, CPU)
        placed |= self._pinned

        layers = {layer: {name: placed[name] for name in names} for layer, names in members.items() if names}
        for layer, own in layers.items():
            if homes[layer] not in own.values():
                homes[layer] = own[max(own, key=lambda name: self._claims[name].nbytes)]
        return Layout(layers, {layer: homes[layer] for layer in layers})

    def _matched(self, override: Override, weights: nn.Weights) -> list[str]:
        if names := list(filter(override.matches, self._claims)):
            return names
        if floats := next(filter(override.matches, weights.claims), None):
            raise ArgumentError(
                f"the pattern {override.text!r} matches no matrix, only tensors such as {floats!r}, "
                "which go wherever they are needed"
            )
        near = ", ".join(difflib.get_close_matches(override.text, self._claims, cutoff=0))
        raise ArgumentError(f"no tensor's name matches the pattern {override.text!r}; the nearest are {near}")
