"""The names of devices, and the options that choose among them."""

from __future__ import annotations

import fnmatch
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from pyllm import arguments
from pyllm._graph import CPU
from pyllm.errors import ArgumentError

TensorDevices: TypeAlias = Mapping[str, str] | Mapping[re.Pattern[str], str] | Mapping[str | re.Pattern[str], str]

FIRST_GPU = CPU + 1
ALL_LAYERS = arguments.LARGEST_LENGTH


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device - FIRST_GPU}"


def format_bytes(count: float) -> str:
    """A number of bytes, such as "1.5 GiB"."""
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    power = sum(count >= 1024**power for power in range(1, len(units)))
    return f"{count / 1024**power:.{min(power, 1)}f} {units[power]}"


class Override(NamedTuple):
    """Where the tensors go whose names match a shell pattern, or hold a match for a regular expression."""

    pattern: str | re.Pattern[str]
    device: int

    def matches(self, name: str) -> bool:
        if isinstance(self.pattern, str):
            return fnmatch.fnmatchcase(name, self.pattern)
        return self.pattern.search(name) is not None

    @property
    def text(self) -> str:
        return self.pattern if isinstance(self.pattern, str) else self.pattern.pattern


@dataclass(frozen=True)
class DeviceRequest:
    """The options of `load` that place a model, checked against each other."""

    layer_count: int | None = 0
    """How many of the last layers go to GPUs. None for as many as fit."""
    shares: Mapping[int, float] | None = None
    """The GPUs for those, with their proportions. None for all that can be used."""
    overrides: tuple[Override, ...] = ()
    is_automatic: bool = False
    """Nobody vouched for the GPUs, so they have to pass the self-test."""
    cause: str = ""
    """The option that decided on `layer_count`."""

    @staticmethod
    def parse(device: object, n_gpu_layers: object, tensor_split: object, tensor_devices: object) -> DeviceRequest:
        name, cause = _checked_name("device", device, "auto"), f"device={device!r}"
        count = None if n_gpu_layers is None else arguments.integer("n_gpu_layers", n_gpu_layers, -1)
        shares = _shares(tensor_split)
        if shares and count == 0:
            raise ArgumentError("tensor_split contradicts n_gpu_layers=0")
        overrides = _overrides(tensor_devices, min(shares or [FIRST_GPU]))

        if name == "auto" and (default := os.environ.get("PYLLM_DEVICE")):
            meaning = _checked_name("PYLLM_DEVICE", default, "auto")
            if _contradiction(meaning, count, shares, overrides) is None:  # It is only a default.
                name, cause = meaning, f"PYLLM_DEVICE={default}"
        if option := _contradiction(name, count, shares, overrides):
            raise ArgumentError(f"{option} contradicts {cause}")

        if name.startswith("cuda:"):
            shares, overrides = {_number(name): 1}, _overrides(tensor_devices, _number(name))
        if count is not None:
            count, cause = ALL_LAYERS if count == -1 else count, f"n_gpu_layers={count}"
        elif name != "auto" or shares:
            count = 0 if name == "cpu" else ALL_LAYERS
        return DeviceRequest(count, shares, overrides, name == "auto", cause)


def _contradiction(
    name: str, count: int | None, shares: Mapping[int, float] | None, overrides: tuple[Override, ...]
) -> str | None:
    """The option that does not go with a device's name, if there is one."""
    if shares and name not in ("auto", "cuda"):
        return "tensor_split"
    if count is not None and name != "auto" and (count == 0) != (name == "cpu"):
        return f"n_gpu_layers={count}"
    if name == "cpu" and any(override.device != CPU for override in overrides):
        return "a GPU in tensor_devices"
    return None


def _checked_name(option: str, value: object, *others: str) -> str:
    names = [*others, "cpu", "cuda"]
    if isinstance(value, str) and re.fullmatch("|".join([*names, "cuda:[0-9]{1,4}"]), value.lower()):
        return value.lower()
    raise ArgumentError(f"{option} must be {', '.join(names)} or cuda:N, not {reprlib.repr(value)}")


def _number(name: str) -> int:
    return CPU if name == "cpu" else FIRST_GPU + int(name.removeprefix("cuda:"))


def _shares(split: object) -> dict[int, float] | None:
    """As in llama.cpp, nothing but zeros means the default."""
    if split is None:
        return None
    values = split.tolist() if isinstance(split, np.ndarray) else split
    if not isinstance(values, list | tuple) or not values:
        raise ArgumentError(f"tensor_split must be a list with a proportion for each GPU, not {reprlib.repr(split)}")
    shares = [arguments.number("a proportion in tensor_split", value) for value in values]
    return {device: share for device, share in enumerate(shares, FIRST_GPU) if share} or None


def _overrides(devices: object, usual_gpu: int) -> tuple[Override, ...]:
    if devices is None:
        return ()
    overrides = []
    if isinstance(devices, Mapping):
        for pattern, device in devices.items():
            if isinstance(pattern.pattern if isinstance(pattern, re.Pattern) else pattern, str):
                name = _checked_name("a device in tensor_devices", device)
                overrides.append(Override(pattern, usual_gpu if name == "cuda" else _number(name)))
        if len(overrides) == len(devices):
            return tuple(overrides)
    raise ArgumentError(f"tensor_devices must map patterns of tensor names to devices, not {reprlib.repr(devices)}")
