"""Targets for fuzzing. `scripts/fuzz` guides them by coverage, and tests/limits mutates their seeds at random.

A target has `seeds()`, which generates valid inputs, and `run(data)`, from which only a `pyllm.Error` may come out.
"""

import functools
import tempfile
from pathlib import Path

TARGETS = ["gguf_file", "model_file", "safetensors_file", "state_file", "imatrix_file", "tool_calls", "stops"]


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="pyllm-fuzz-")


def scratch(name, data=None):
    """The path of a new temporary file. An earlier one of that name stays valid for those who have mapped it."""
    path = Path(_folder().name, name)
    path.unlink(missing_ok=True)
    if data is not None:
        path.write_bytes(data)
    return path
