"""Control vectors in GGUF, as llama.cpp and repeng write them."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ModelFileError
from pyllm.formats.files import quoted
from pyllm.formats.gguf import open_gguf

_DIRECTION = re.compile(r"direction\.([0-9]{1,9})")


def read_directions(path: Path) -> dict[int, NDArray[np.float32]]:
    """What is added after each of some blocks, by the block's number."""
    if path.is_dir():
        raise ModelFileError(f"{quoted(path)} is a folder, and a control vector is a GGUF file")
    directions = {}
    for name, tensor in open_gguf(path, mmap=False).tensors.items():
        if not (match := _DIRECTION.fullmatch(name)):
            raise ModelFileError(f"{quoted(path)} is not a control vector: its tensor {name!r} is no 'direction.N'")
        directions[int(match[1])] = tensor.to_float32()
    return directions
