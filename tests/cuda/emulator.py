"""Controls of the CUDA emulator in tests/emulator/.

A process that cannot call these can be given PYLLM_EMULATOR_DEVICES (a count, or `no-driver`), PYLLM_EMULATOR_MEMORY
(bytes on each device), PYLLM_EMULATOR_MULTIPROCESSORS, PYLLM_EMULATOR_ORDER=descending and PYLLM_EMULATOR_CORRUPT=1.
"""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import os
from pathlib import Path

MAX_DEVICES = 16
OUT_OF_MEMORY, UNKNOWN_ERROR = 2, 999


@dataclasses.dataclass(frozen=True)
class Settings:
    devices: int
    driver_version: int  # such as 13000, or 0 for no driver
    capability: int  # such as 86. Below 80 no kernel can be launched
    multiprocessors: int
    descending: bool  # the order of blocks, warps and lanes
    corrupt: bool  # every float that a kernel stores is then wrong by a quarter or more
    memory: tuple[int, ...]  # bytes, by device


@dataclasses.dataclass(frozen=True)
class Counters:
    """Work is counted when it is enqueued. One reading minus another is what happened between them."""

    pinned_bytes: int
    streams: int
    events: int
    graphs: int  # captured and executable
    calls: int
    allocations: int  # on devices and pinned
    synchronisations: int  # freeing memory is one too
    kernel_launches: int  # outside graphs
    graph_launches: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_between_devices: int
    bytes_within_devices: int
    clock: int  # simulated nanoseconds that the host has waited
    bytes_in_use: tuple[int, ...]  # by device, rounded up as a driver does
    busy: tuple[int, ...]  # simulated nanoseconds of kernels, by device

    def __sub__(self, earlier):
        def subtract(a, b):
            return tuple(map(subtract, a, b)) if isinstance(a, tuple) else a - b

        return Counters(*subtract(dataclasses.astuple(self), dataclasses.astuple(earlier)))

    @property
    def held(self):
        """How much there is of each thing that must be given back, leaving out those of which there is none."""
        amounts = {name: getattr(self, name) for name in ("pinned_bytes", "streams", "events", "graphs")}
        amounts |= {f"bytes on device {device}": amount for device, amount in enumerate(self.bytes_in_use)}
        return {name: amount for name, amount in amounts.items() if amount}

    @property
    def overlap(self):
        """How many devices ran kernels at once, on average. It is at most 1 if they took turns."""
        return sum(self.busy) / self.clock


@functools.cache
def _structure(record):
    fields = [
        (field.name, ctypes.c_int64 if field.type in (int, bool) else ctypes.c_int64 * MAX_DEVICES)
        for field in dataclasses.fields(record)
    ]
    return type(record.__name__, (ctypes.Structure,), {"_fields_": fields})


def _read(record, getter):
    raw = _structure(record)()
    getter(ctypes.byref(raw))
    return record(*(field.type(getattr(raw, field.name)) for field in dataclasses.fields(record)))


def installed(name):
    """The path of a library that is installed beside the extension modules."""
    return Path(importlib.util.find_spec("pyllm._graph").origin).with_name(name)


def library_path():
    return Path(os.environ.get("PYLLM_CUDA_LIBRARY") or installed("libpyllm_cuda_emulated.so"))


class Emulator:
    """The emulator inside one library, by default the one that pyllm uses. It is loaded when it is first needed."""

    def __init__(self, path=None):
        self._path = path

    @functools.cached_property
    def library(self):
        library = ctypes.CDLL(str(self._path or library_path()))
        library.emulator_fault.restype = library.emulator_failed_call.restype = ctypes.c_char_p
        library.emulator_fail_call.argtypes = [ctypes.c_int64, ctypes.c_int]
        return library

    def settings(self):
        return _read(Settings, self.library.emulator_get_settings)

    def configure(self, **changes):
        """Changes fields of `Settings`. `memory` is one size for all devices, or sizes for the first few."""
        current = self.settings()
        memory = changes.pop("memory", ())
        memory = (memory,) * MAX_DEVICES if isinstance(memory, int) else (*memory, *current.memory[len(memory) :])
        changed = dataclasses.replace(current, memory=memory, **changes)
        if not 0 <= changed.devices <= MAX_DEVICES:
            raise ValueError(f"the emulator has up to {MAX_DEVICES} devices, not {changed.devices}")
        self.library.emulator_set_settings(ctypes.byref(_structure(Settings)(*dataclasses.astuple(changed))))

    @contextlib.contextmanager
    def configured(self, **changes):
        before = self.settings()
        self.configure(**changes)
        try:
            yield
        finally:
            self.configure(**dataclasses.asdict(before))

    def counters(self):
        return _read(Counters, self.library.emulator_get_counters)

    def fault(self):
        """What went wrong on a device, or None. Until it is reset, every use of a device reports it."""
        return self.library.emulator_fault().decode() or None

    def reset_fault(self):
        """Forgets a fault, and the work that was waiting behind it."""
        self.library.emulator_reset_fault()

    @contextlib.contextmanager
    def failing_call(self, number, error=UNKNOWN_ERROR):
        """Makes one call of the runtime fail, 1 being the next. A call that frees something still frees it.

        Yields a function that gives the name of the call that failed, or None if there have not been so many.
        """
        self.library.emulator_fail_call(number, error)
        victim = None

        def failed_call():
            return (self.library.emulator_failed_call().decode() or None) if is_armed else victim

        is_armed = True
        try:
            yield failed_call
        finally:
            victim, is_armed = failed_call(), False
            self.library.emulator_fail_call(0, 0)


emulator = Emulator()
