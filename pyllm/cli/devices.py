"""The options that place a model, under pyllm's names and llama.cpp's."""

import re
from dataclasses import dataclass
from typing import Annotated, TypedDict

from typer import Option

from pyllm.errors import ArgumentError

# A pattern may hold commas too, as in {1,2}.
_OVERRIDE = re.compile(r"(.+?)=([\w:]+)(?:,|$)")


class DeviceOptions(TypedDict):
    device: str
    n_gpu_layers: int | None
    tensor_split: list[float] | None
    tensor_devices: dict[re.Pattern[str], str]


@dataclass(frozen=True)
class Devices:
    """Where a model runs."""

    device: Annotated[
        str, Option("--device", "-dev", metavar="DEVICE", help="auto (as much as fits on GPUs), cpu, cuda or cuda:N.")
    ] = "auto"
    gpu_layers: Annotated[
        str,
        Option("--n-gpu-layers", "--gpu-layers", "-ngl", metavar="N", help="Layers on GPUs: a number, all or auto."),
    ] = "auto"
    tensor_split: Annotated[
        str | None, Option("--tensor-split", "-ts", metavar="N,N", help="Each GPU's proportion of those, such as 3,1.")
    ] = None
    override_tensor: Annotated[
        list[str] | None,
        Option("--override-tensor", "-ot", metavar="REGEX=DEVICE", help="Place tensors, as in exps=CPU. Repeatable."),
    ] = None

    @property
    def options(self) -> DeviceOptions:
        if "," in self.device:
            raise ArgumentError("--device takes one device; choose several with -ts or CUDA_VISIBLE_DEVICES")
        return {
            "device": _device(self.device),
            "n_gpu_layers": _layer_count(self.gpu_layers),
            "tensor_split": None if self.tensor_split is None else _proportions(self.tensor_split),
            "tensor_devices": _overrides(self.override_tensor or []),
        }


def _device(name: str) -> str:
    """llama.cpp says "none" and "CUDA0"."""
    return "cpu" if name.lower() == "none" else re.sub(r"(?i)^cuda(?=[0-9])", "cuda:", name)


def _layer_count(text: str) -> int | None:
    if text.lower() in ("auto", "all"):
        return None if text.lower() == "auto" else -1
    if not re.fullmatch(r"-1|[0-9]{1,9}", text):
        raise ArgumentError(f"-ngl takes a number of layers, all or auto, not {text!r}")
    return int(text)


def _proportions(text: str) -> list[float]:
    try:
        return [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        raise ArgumentError(f"-ts takes proportions such as 3,1, not {text!r}") from None


def _overrides(items: list[str]) -> dict[re.Pattern[str], str]:
    devices: dict[re.Pattern[str], str] = {}
    for item in items:
        if not item or _OVERRIDE.sub("", item):
            raise ArgumentError(f"-ot takes REGEX=DEVICE, such as exps=CPU, not {item!r}")
        for pattern, device in _OVERRIDE.findall(item):
            try:
                devices.setdefault(re.compile(pattern), _device(device))
            except (re.error, OverflowError) as error:
                raise ArgumentError(f"-ot takes a regular expression, and {pattern!r} is not one: {error}") from None
    return devices
