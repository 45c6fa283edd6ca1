"""What `Model.placement` returns."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pyllm._graph import CPU, describe_gpu
from pyllm.engine.devices import device_name, format_bytes
from pyllm.engine.footprint import Footprint
from pyllm.engine.network import Network
from pyllm.engine.options import ContextSettings


@dataclass(frozen=True)
class LayerPlacement:
    name: str
    """Such as "input", "blk.0" or "output"."""
    device: str
    elsewhere: tuple[tuple[str, str], ...]
    """The name and the device of each of its matrices that is on another."""


@dataclass(frozen=True)
class DeviceUse:
    device: str
    name: str
    """A GPU's own, as its driver gives it."""
    weight_bytes: int
    cache_bytes: int
    """For one sequence of `n_ctx` tokens."""
    buffer_bytes: int
    """For one context."""


@dataclass(frozen=True)
class CpuOps:
    op: str
    count: int
    reason: str


@dataclass(frozen=True)
class Placement:
    """Where a model runs. Printed, it is a short table."""

    layers: tuple[LayerPlacement, ...]
    devices: tuple[DeviceUse, ...]
    cpu_ops: tuple[CpuOps, ...]
    n_ctx: int
    reason: str
    """Why any weights stayed on the CPU. Empty if none did."""

    @property
    def gpus(self) -> tuple[DeviceUse, ...]:
        """The devices other than the CPU."""
        return tuple(use for use in self.devices if use.device != "cpu")

    def __str__(self) -> str:
        rows = [*self._layer_rows(), *self._device_rows(), *self._cpu_rows()]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:{width}}  {text}" for label, text in rows)

    def _layer_rows(self) -> Iterator[tuple[str, str]]:
        for text, group in itertools.groupby(self.layers, _whereabouts):
            first, *others = group
            yield f"{first.name} to {others[-1].name}" if others else first.name, text

    def _device_rows(self) -> Iterator[tuple[str, str]]:
        for use in self.devices:
            cache = f"{format_bytes(use.cache_bytes)} of cache for {self.n_ctx:,} tokens"
            sizes = f"{format_bytes(use.weight_bytes)} of weights, {cache}, {format_bytes(use.buffer_bytes)} of buffers"
            yield use.device, f"{use.name}: {sizes}" if use.name else sizes

    def _cpu_rows(self) -> Iterator[tuple[str, str]]:
        if self.reason:
            yield "left on the CPU" if self.gpus else "no GPU is used", self.reason
        if not self.gpus:
            return
        if not self.cpu_ops:
            yield "ops on the CPU", "none"
        for index, reason in enumerate(dict.fromkeys(ops.reason for ops in self.cpu_ops)):
            counts = ", ".join(f"{ops.count} {ops.op}" for ops in self.cpu_ops if ops.reason == reason)
            yield "" if index else "ops on the CPU", f"{counts}: {reason}"


def describe_placement(network: Network, settings: ContextSettings, reason: str) -> Placement:
    layout, footprint = network.layout, Footprint(network, settings)
    layers = []
    for layer, home in layout.homes.items():
        others = ((name, device_name(device)) for name, device in layout.layers[layer].items() if device != home)
        layers.append(LayerPlacement(layer, device_name(home), tuple(others)))
    devices = (
        DeviceUse(device_name(device), "" if device == CPU else describe_gpu(device)["name"], *sizes)
        for device, sizes in footprint.at(settings.n_ctx).items()
    )
    operations = (operation for trace in footprint.traces for operation in trace.batch.graph.operations)
    counts = Counter((name, why) for name, device, why in operations if device == CPU)
    cpu_ops = (CpuOps(name, count, why) for (name, why), count in counts.items())
    return Placement(tuple(layers), tuple(devices), tuple(cpu_ops), settings.n_ctx, reason)


def _whereabouts(layer: LayerPlacement) -> str:
    """The same words for layers that are placed alike."""
    parts = [layer.device]
    for device in dict.fromkeys(device for _, device in layer.elsewhere):
        names = (name for name, each in layer.elsewhere if each == device)
        short = (name.removeprefix(f"{layer.name}.").removesuffix(".weight") for name in names)
        parts.append(f"{', '.join(short)} on {device}")
    return "; ".join(parts)
