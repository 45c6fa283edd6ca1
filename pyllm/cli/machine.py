"""What pyllm is, and what it runs on."""

import contextlib
import platform
import re
import subprocess
import sys
from pathlib import Path


def version() -> str:
    from importlib import metadata  # Slow to import, and `run` does not need it.

    return metadata.version("pyllm")


def processor() -> str:
    """The CPU's name, or failing that its architecture."""
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return _search("/proc/cpuinfo", r"(?m)^(?:model name|Model)\s*: (.+)") or platform.machine()


def huge_pages() -> str | None:
    """Linux's setting for transparent huge pages: "always", "madvise" or "never"."""
    return _search("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]")


def _search(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None
