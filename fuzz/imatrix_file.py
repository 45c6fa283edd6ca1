"""An importance matrix in either format. What loads must save, and load again as the same."""

import struct

import numpy as np

from fuzz import scratch
from pyllm.formats.imatrix import Imatrix, Inputs


def seeds():
    entries = {name: Inputs(np.ones((rows, 4), "f4"), np.ones(rows, "f4")) for name, rows in [("a", 1), ("b", 2)]}
    Imatrix(entries, ["text"], 2, 8).save(path := scratch("seed.gguf"))
    legacy = struct.pack("<ii1sii2fi1siif", 2, 1, b"a", 3, 2, 1, 2, 1, b"b", 1, 1, 5)
    return [path.read_bytes(), legacy, legacy + struct.pack("<ii4s", 2, 4, b"text")]


def run(data):
    first = Imatrix.load(scratch("input.imatrix", data))
    first._record()
    first.save(path := scratch("saved.gguf"))
    second = Imatrix.load(path)
    assert second.unreached == first.unreached
    assert all(np.array_equal(second.entries[name].squares, squares) for name, (squares, _) in first.entries.items())
