"""Attach the callback of callback.c, which runs without the GIL. Run it as: callback.py MODEL build/libcallback.so"""

import ctypes
import sys

import pyllm


class Peak(ctypes.Structure):
    _fields_ = (("value", ctypes.c_float), ("position", ctypes.c_int32), ("name", ctypes.c_char * 64))


model, library, peak = pyllm.load(sys.argv[1]), ctypes.CDLL(sys.argv[2]), Peak()
with model.context(on_eval=(library.find_peak, ctypes.byref(peak))) as context:
    context.decode(model.tokenizer.encode("The capital of France is"), logits="all")
print(f"{peak.value:.6g} in {peak.name.decode()}, at position {peak.position}")
