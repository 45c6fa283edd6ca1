"""llama.cpp's samplers, through its shared library."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ENTRY = np.dtype([("token", np.int32), ("logit", np.float32), ("probability", np.float32)])
_PARAMETERS: dict[str, list[Any]] = {
    "dist": [c_uint32],
    "top_k": [c_int32],
    "top_p": [c_float, c_size_t],
    "min_p": [c_float, c_size_t],
    "typical": [c_float, c_size_t],
    "top_n_sigma": [c_float],
    "xtc": [c_float, c_float, c_size_t, c_uint32],
    "temp_ext": [c_float, c_float, c_float],
}


class _Array(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("is_sorted", c_bool))


class LlamaChain:
    """Each sampler is the end of a `llama_sampler_init_` function's name, with its arguments."""

    def __init__(self, library_path: str, samplers: dict[str, tuple[float, ...]]) -> None:
        library, self._samplers = ctypes.CDLL(library_path), []
        for name, values in samplers.items():
            make = getattr(library, f"llama_sampler_init_{name}")
            make.argtypes, make.restype = _PARAMETERS[name], c_void_p
            self._samplers.append(c_void_p(make(*values)))
        self._apply = library.llama_sampler_apply

    def load(self, logits: NDArray[np.float32]) -> None:
        self._entries = np.zeros(len(logits), _ENTRY)
        self._entries["token"], self._entries["logit"] = np.arange(len(logits)), logits
        self._array = _Array(self._entries.ctypes.data, len(logits), -1, False)

    def run(self) -> None:
        for sampler in self._samplers:
            self._apply(sampler, ctypes.byref(self._array))

    def survivors(self) -> NDArray[np.float32]:
        """The logits that are left, as a whole row."""
        first = (self._array.data - self._entries.ctypes.data) // _ENTRY.itemsize
        entries, row = self._entries[first : first + self._array.size], np.full(len(self._entries), -np.inf, np.float32)
        row[entries["token"]] = entries["logit"]
        return row
