"""`pyllm doctor`."""

import os
import platform
from collections.abc import Mapping
from typing import Any

from pyllm._graph import default_threads, describe_gpu, gpu_count, instruction_sets, memory_bytes
from pyllm.cli import machine
from pyllm.cli.options import AsJson
from pyllm.cli.terminal import write, write_facts, write_json
from pyllm.engine.devices import FIRST_GPU, device_name, format_bytes
from pyllm.engine.gpus import GPU_ERRORS, cuda_build, pass_self_test
from pyllm.engine.options import default_backend
from pyllm.errors import DeviceError, UnsupportedError, printable

_HUGE_PAGES = {None: "not available", "never": "never (setting them to madvise makes decoding faster)"}
_BUILDS = {
    "built": "built by {compiler}, for {architectures}",
    "off": "switched off, by PYLLM_CUDA=OFF",
    "no compiler": "not built, since the install found no nvcc",
    "failed": "FAILED to build; the log is below",
}


def doctor(as_json: AsJson = False) -> None:
    """Show what pyllm will use on this machine."""
    problem = chosen = None
    try:
        chosen = default_backend(1).name
    except UnsupportedError as error:  # The rest of the report shows what would work.
        problem = error
    pages, cuda = machine.huge_pages(), _cuda()
    facts = {
        "version": machine.version(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu": machine.processor(),
        "instruction_sets": instruction_sets(),
        "instruction_set": chosen,
        "PYLLM_ISA": os.environ.get("PYLLM_ISA") or None,
        "threads": default_threads(),
        "memory_bytes": memory_bytes(),
        "huge_pages": pages,
        "PYLLM_DEVICE": os.environ.get("PYLLM_DEVICE") or None,
        "cuda": cuda,
    }
    if as_json:
        write_json(facts)
    else:
        write_facts(
            {
                "pyllm": facts["version"],
                "Python": f"{facts['python']} on {facts['system']}",
                "CPU": facts["cpu"],
                "instruction sets": ", ".join(instruction_sets()),
                "chosen": chosen or "none",
                "PYLLM_ISA": facts["PYLLM_ISA"] or "not set",
                "threads": f"{facts['threads']} by default, of {os.cpu_count()} logical CPUs",
                "memory": format_bytes(memory_bytes()),
                "huge pages": _HUGE_PAGES.get(pages, pages),
                "PYLLM_DEVICE": facts["PYLLM_DEVICE"] or "not set",
                **_cuda_lines(cuda),
            }
        )
        if log := cuda["build"]["log"]:
            write(f"\n{printable(log)}\n")
    if problem:
        raise UnsupportedError(f"PYLLM_ISA: {problem}")


def _cuda() -> dict[str, Any]:
    report = {"build": cuda_build(), "library": os.environ.get("PYLLM_CUDA_LIBRARY") or None}
    try:
        count = gpu_count()
    except DeviceError as error:
        return report | {"driver": None, "gpus": [], "problem": str(error)}
    gpus = [_gpu(device) for device in range(FIRST_GPU, FIRST_GPU + count)]
    version = max(gpu.pop("driver_version", 0) for gpu in gpus)
    driver = f"{version // 1000}.{version % 1000 // 10}" if version else None
    return report | {"driver": driver, "gpus": gpus, "problem": None}


def _gpu(device: int) -> dict[str, Any]:
    gpu: dict[str, Any] = {"device": device_name(device), "problem": None}
    try:
        gpu |= describe_gpu(device)
        pass_self_test(device)
    except GPU_ERRORS as error:
        gpu["problem"] = str(error)
    return gpu


def _cuda_lines(cuda: Mapping[str, Any]) -> dict[str, str | None]:
    lines = {
        "CUDA library": _BUILDS.get(cuda["build"]["status"], "no record of a build").format(**cuda["build"]),
        "PYLLM_CUDA_LIBRARY": cuda["library"],
        "driver": cuda["driver"] and f"for CUDA {cuda['driver']}",
        "GPU": cuda["problem"] and f"none: {cuda['problem']}",
    }
    for gpu in cuda["gpus"]:
        lines[gpu["device"]] = gpu["problem"] or "passed the self-test"
        if "name" in gpu:
            memory = f"{format_bytes(gpu['free_bytes'])} free of {format_bytes(gpu['total_bytes'])}"
            lines[gpu["device"]] = f"{gpu['name']}, sm_{gpu['major']}{gpu['minor']}, {memory}; {lines[gpu['device']]}"
    return lines
