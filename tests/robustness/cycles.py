"""Loads, uses and closes a model again and again. Its arguments are the model's file and each round's cycles."""

import ctypes
import gc
import json
import sys
import threading
from pathlib import Path

import numpy as np
import psutil

import pyllm
from tests.robustness.allocator import held

_CYCLES_FOR_EACH_USE = 10


class _Heap(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # fmt: skip


def use(model):
    """Returns what a careless program would keep."""
    adapter = model.load_control_vector({1: np.ones(64, np.float32)})
    context, stream = model.context(lora=adapter), model.generate([1], stream=True, regex="[a-z]{99}")
    return adapter, context, stream, next(stream), context.decode([1]), model.score([1], [[2]]), model.embed([[1]])


def cycle(path, number):
    with pyllm.load(path, threads=3, repack=number % 3 > 0) as model:
        kept = use(model) if number % _CYCLES_FOR_EACH_USE == 0 else None
        assert kept is None or all(held().values())
    assert not any(held().values()), f"closing left {held()} in cycle {number}"


def measure():
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
    gc.collect()
    sys._clear_type_cache()  # It keeps thousands of names.
    describe, process = ctypes.CDLL(None).mallinfo2, psutil.Process()
    describe.restype = _Heap
    heap = describe()
    return {
        "heap": heap.used + heap.mapped,
        "objects": sys.getallocatedblocks(),
        "resident": process.memory_info().rss,
        "threads": process.num_threads(),
        "files": process.num_fds(),
        "mappings": Path("/proc/self/maps").read_text().count(sys.argv[1]),
    }


if __name__ == "__main__":
    measures = []
    for count in map(int, sys.argv[2:]):
        for number in range(count):
            cycle(sys.argv[1], number)
        measures.append(measure())
    print(json.dumps({name: np.diff([each[name] for each in measures]).tolist() for name in measures[0]}))
