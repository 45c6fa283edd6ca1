"""`pyllm bench --kernels`: each kernel's speed as a share of what the machine can do."""

import dataclasses

from pyllm.cli import machine
from pyllm.cli.terminal import write, write_facts, write_json, write_table
from pyllm.debug.kernels import Timing, Workload, time_kernels
from pyllm.engine.options import default_backend


def bench_kernels(threads: int, workload: Workload, as_json: bool) -> None:
    backend = default_backend(threads)
    timings = list(time_kernels(backend, workload))
    setup = {"cpu": machine.processor(), "instruction_set": backend.name, "threads": backend.threads}
    if as_json:
        write_json(setup | dataclasses.asdict(workload) | {"results": list(map(dataclasses.asdict, timings))})
        return
    write_facts({name.replace("_", " "): value for name, value in setup.items()})
    write("\n")
    header = ("kernel", "type", "tokens", "GOP/s", "ceiling", "share", "GB/s", "ceiling", "share")
    write_table(list(map(_row, timings)), header)


def _row(timing: Timing) -> list[str]:
    def against(rate: float, ceiling: float) -> list[str]:
        return [f"{rate / 1e9:.1f}", f"{ceiling / 1e9:.1f}", f"{rate / ceiling:.0%}"]

    multiplying = against(timing.operations_per_second, timing.multiply_ceiling)
    reading = against(timing.bytes_per_second, timing.read_ceiling)
    return [timing.kernel, timing.type, str(timing.tokens), *multiplying, *reading]
