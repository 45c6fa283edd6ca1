"""A safetensors file. A header that is whole JSON is also tried with its size put right."""

import contextlib

import numpy as np
from safetensors.numpy import save

import pyllm
from fuzz import scratch
from pyllm.formats.safetensors import read_safetensors


def seeds():
    arrays = {"a": np.ones((2, 3), np.float32), "b": np.ones(3, np.float16), "c": np.ones((), np.int64)}
    return [save(arrays, {"format": "pt"}), save({"empty": np.ones((0, 2), np.float32), "u": np.ones(5, np.uint8)})]


def run(data):
    with contextlib.suppress(pyllm.Error):
        _read(max(data.rfind(b"}") - 7, 0).to_bytes(8, "little") + data[8:])
    _read(data)


def _read(data):
    for tensor in read_safetensors([scratch("input.safetensors", data)]).values():
        assert len(tensor.read().tobytes()) == tensor.nbytes <= len(data)
