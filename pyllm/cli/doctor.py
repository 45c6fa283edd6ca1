"""`pyllm doctor`."""

import os
import platform

from pyllm._graph import default_threads, instruction_sets, memory_bytes
from pyllm.cli import machine
from pyllm.cli.options import AsJson
from pyllm.cli.terminal import size, write_facts, write_json
from pyllm.engine.options import default_backend
from pyllm.errors import UnsupportedError

_HUGE_PAGES = {None: "not available", "never": "never (setting them to madvise makes decoding faster)"}


def doctor(as_json: AsJson = False) -> None:
    """Show what pyllm will use on this machine."""
    problem = chosen = None
    try:
        chosen = default_backend(1).name
    except UnsupportedError as error:  # The rest of the report shows what would work.
        problem = error
    pages = machine.huge_pages()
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
        "gpu": None,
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
                "memory": size(memory_bytes()),
                "huge pages": _HUGE_PAGES.get(pages, pages),
                "GPU": "not used: this version has no CUDA backend",
            }
        )
    if problem:
        raise UnsupportedError(f"PYLLM_ISA: {problem}")
