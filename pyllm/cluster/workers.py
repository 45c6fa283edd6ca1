"""Which model runs on a cluster, how many times, and with what share of it."""

from __future__ import annotations

import copy
import inspect
import math
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyllm
from pyllm import arguments, formats
from pyllm._graph import memory_bytes
from pyllm.cluster.nodes import Node, cpus_of_this_node
from pyllm.engine.devices import DeviceRequest
from pyllm.engine.options import ContextSettings, given
from pyllm.errors import ArgumentError, Error
from pyllm.formats.files import StrPath

_PLACING = ("device", "n_gpu_layers", "tensor_split", "tensor_devices")


class WorkerError(Error):
    """A process of a job died more often than `retries` allows, or Ray itself failed."""


class Size(NamedTuple):
    """A number of workers, and the CPUs of each."""

    workers: int
    cpus: int


class Workers:
    """Processes that each load one model. Nothing starts until a job or a deployment uses them.

    Args:
        source: As for `pyllm.load`. A path has to be the same on every node.
        count: By default as many as fit or, if neither `cpus` nor `gpus` is given, one for each node.
        cpus: The CPUs that Ray reserves for each, and so its threads. By default, an equal share.
        gpus: The GPUs that Ray reserves for each. With none, the model runs on the CPU.
        retries: How often a worker that dies is replaced, and a batch run again.
        setup: Called in each before it loads the model, for example to register an architecture.
        options: The other options of `pyllm.load`.
    """

    def __init__(
        self,
        source: StrPath,
        *,
        count: int | None = None,
        cpus: int | None = None,
        gpus: float = 0,
        retries: int = 3,
        setup: Callable[[], object] | None = None,
        **options: Any,
    ) -> None:
        self.source = portable("the model", source)
        self.count = None if count is None else arguments.integer("count", count, 1)
        self.cpus = None if cpus is None else arguments.integer("cpus", cpus, 1)
        self.gpus = arguments.number("gpus", gpus)
        self.retries = arguments.integer("retries", retries)
        self._setup = arguments.function("setup", setup)
        self._options = _checked(options, self.gpus)

    def __repr__(self) -> str:
        return f"Workers({os.fspath(self.source)!r}, count={self.count}, cpus={self.cpus}, gpus={self.gpus:g})"

    def _downloaded(self) -> Workers:
        """The same workers, for a Ray that cannot reach the hub."""
        workers = copy.copy(self)
        workers.source = formats.resolve(self.source).absolute()
        return workers

    def _size(self, nodes: Sequence[Node], *, spare_cpus: int = 0, may_grow: bool = True) -> Size:
        """Fills in what was left out. Only with all of it given does a job wait for a cluster that `may_grow`."""
        if self.count and self.cpus and may_grow:
            return Size(self.count, self.cpus)
        nodes = sorted(node for node in nodes if node.cpus >= 1 and node.gpus >= self.gpus)
        if nodes and sum(node.cpus for node in nodes) > spare_cpus:
            nodes[-1] = nodes[-1]._replace(cpus=nodes[-1].cpus - spare_cpus)

        def room(cpus: int) -> int:
            return sum(int(min(node.cpus // cpus, self._room_on_gpus(node))) for node in nodes)

        usual = room(self.cpus or 1) if self.cpus or self.gpus else sum(node.cpus >= 1 for node in nodes)
        count = self.count or max(usual, 1)
        choices = [self.cpus] if self.cpus else range(int(max((node.cpus for node in nodes), default=0)), 0, -1)
        if cpus := next((each for each in choices if room(each) >= count), None):
            return Size(count, cpus)
        raise ArgumentError(
            f"Ray has room for {room(self.cpus or 1)} workers with cpus={self.cpus or 1} and gpus={self.gpus:g}, "
            f"not {count}" + ("; give both count and cpus to wait for room" if may_grow else "")
        )

    def _room_on_gpus(self, node: Node) -> float:
        if self.gpus >= 1:
            return node.gpus // self.gpus
        return node.gpus * int(1 / self.gpus) if self.gpus else math.inf  # A share cannot span two GPUs.

    def _load(self, cpus: int) -> pyllm.Model:
        """Runs in a worker."""
        if self._setup:
            self._setup()
        options = dict(self._options)
        if not self.gpus and "cache_bytes" not in options:
            # Each model would otherwise count on most of the node's memory.
            options["cache_bytes"] = int(memory_bytes() * 3 / 4 * cpus / cpus_of_this_node())
        return pyllm.load(self.source, threads=cpus, **options)


def as_workers(given: Workers | StrPath) -> Workers:
    return given if isinstance(given, Workers) else Workers(given)


def portable(name: str, source: object) -> StrPath:
    """A path or a hub name that means the same in another working directory."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentError(f"{name} must be a path or a hub name, for workers to load, not {reprlib.repr(source)}")
    return Path(source).absolute() if os.path.exists(source) else source  # noqa: PTH110  # Path's own can raise.


def _checked(options: Mapping[str, Any], gpus: float) -> dict[str, Any]:
    """The options of `load`, with the device that the reservation calls for."""
    options = {name: value for name, value in options.items() if value is not None}
    if "threads" in options:
        raise ArgumentError("a worker has a thread for each CPU that it reserves: give cpus in place of threads")
    if gpus > 1 and not gpus.is_integer():
        raise ArgumentError(f"gpus must be a whole number or a share of one GPU, not {gpus}")
    named = inspect.signature(pyllm.load).parameters.keys() - {"source", "options"}
    ContextSettings.parse(given({name: options[name] for name in options.keys() - named}), trained_length=1)
    if not gpus:
        if options.get("device", "auto") not in ("auto", "cpu") or options.get("n_gpu_layers"):
            raise ArgumentError("a worker may use only the GPUs that it reserves: give gpus too")
        options["device"] = "cpu"
    options.setdefault("device", "cuda")
    DeviceRequest.parse(*map(options.get, _PLACING))
    return options
