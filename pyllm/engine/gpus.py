"""Which of the machine's GPUs a model can use."""

import functools
import json
import os
import threading
from pathlib import Path
from typing import NamedTuple

from pyllm import _graph
from pyllm._graph import CPU, describe_gpu, gpu_count
from pyllm.engine.devices import FIRST_GPU, DeviceRequest, device_name
from pyllm.errors import DeviceError, OutOfMemoryError, UnsupportedError

GPU_ERRORS = (DeviceError, OutOfMemoryError, UnsupportedError)
"""What looking at a GPU, or testing it, can raise."""

_testing = threading.Lock()


class Gpus(NamedTuple):
    devices: tuple[int, ...] = ()
    """Those that can take layers."""
    absence: str = ""
    """Why there are none."""
    warnings: tuple[str, ...] = ()


def find_gpus(request: DeviceRequest) -> Gpus:
    """Raises if the request names a GPU that cannot be used, or needs one and there is none."""
    for device in sorted({*(request.shares or ()), *(override.device for override in request.overrides)} - {CPU}):
        _check(device, request)
    if request.layer_count == 0:
        return Gpus(absence=request.cause)
    if request.shares:
        return Gpus(tuple(request.shares))

    try:
        count = gpu_count()
    except DeviceError as error:
        if request.layer_count is not None:
            raise
        warning = f"the model runs on the CPU, though this machine has an NVIDIA GPU: {error}"
        return Gpus(absence=str(error), warnings=(warning,) if _should_have_worked() else ())
    usable, problems = [], []
    for device in range(FIRST_GPU, FIRST_GPU + count):
        try:
            _check(device, request)
            usable.append(device)
        except GPU_ERRORS as error:
            problems.append(f"{device_name(device)} cannot be used: {error}")
    if not usable and request.layer_count is not None:
        raise DeviceError("; ".join(problems))
    return Gpus(tuple(usable), "; ".join(problems), tuple(problems))


def pass_self_test(device: int) -> None:
    """Raises unless the GPU agrees with the CPU. A verdict holds for the life of the process."""
    with _testing:
        if fault := _fault_of(device):
            raise DeviceError(f"the self-test of {device_name(device)} failed: {fault}")


def cuda_build() -> dict[str, str]:
    """What the install recorded: "status", "compiler", "architectures" and "log"."""
    try:
        record: dict[str, str] = json.loads(Path(_graph.__file__).with_name("cuda_build.json").read_text())
    except (OSError, ValueError):
        return {"status": "unknown", "compiler": "", "architectures": "", "log": ""}
    return record


def _check(device: int, request: DeviceRequest) -> None:
    describe_gpu(device)
    if request.is_automatic:
        pass_self_test(device)


@functools.cache
def _fault_of(device: int) -> str | None:
    """A lack of memory is no verdict, so it is raised, and not kept."""
    from pyllm.engine.self_test import find_fault

    try:
        return find_fault(device)
    except DeviceError as error:
        return str(error)


def _should_have_worked() -> bool:
    """Whether CUDA was meant to be built, and there is a card that nobody hid from it."""
    is_hidden = not os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition("-")[0]  # Empty, or -1.
    return not is_hidden and _has_card() and cuda_build()["status"] in ("built", "failed")


def _has_card() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))
