"""The emulated CUDA runtime and the kernels of tests/emulator/planted/, called as a C program would call them."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

import numpy as np

from tests.cuda.emulator import Emulator

TO_DEVICE, TO_HOST = 1, 2


class CudaError(Exception):
    pass


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("blocks", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_size_t),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def view(address, count, dtype=np.uint32):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


class Runtime(Emulator):
    """Raises what a call returns, and frees at `close` all that was made through it."""

    def __init__(self, path):
        super().__init__(path)
        self.library.cudaGetErrorName.restype = self.library.cudaGetErrorString.restype = c_char_p
        self.library.planted_kernel.restype = c_void_p
        self._made = {}
        self.stream = self.new_stream()

    def close(self):
        while self._made:
            self.destroy(next(reversed(self._made)))

    def call(self, name, *arguments):
        # Integers and pointers are all passed in whole registers.
        if status := getattr(self.library, name)(*(c_void_p(a) if isinstance(a, int) else a for a in arguments)):
            error, text = self.library.cudaGetErrorName(status), self.library.cudaGetErrorString(status)
            raise CudaError(f"{error.decode()}: {text.decode()}")

    def query(self, name, *arguments, kind=c_int):
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value

    def _make(self, maker, destroyer, *arguments):
        handle = self.query(maker, *arguments, kind=c_void_p)
        self._made[handle] = destroyer
        return handle

    def destroy(self, handle):
        self.call(self._made.pop(handle), handle)

    def new_stream(self):
        return self._make("cudaStreamCreateWithFlags", "cudaStreamDestroy", 1)

    def allocate(self, size):
        return self._make("cudaMalloc", "cudaFree", size)

    def pin(self, size):
        return self._make("cudaMallocHost", "cudaFreeHost", size)

    def record(self, stream=None, flags=0):
        event = self._make("cudaEventCreateWithFlags", "cudaEventDestroy", flags)
        self.call("cudaEventRecord", event, stream or self.stream)
        return event

    def begin_capture(self):
        self.call("cudaStreamBeginCapture", self.stream, 1)

    def end_capture(self):
        graph = c_void_p()
        self.call("cudaStreamEndCapture", self.stream, byref(graph))
        executable = self._make("cudaGraphInstantiate", "cudaGraphExecDestroy", graph, 0)
        self.call("cudaGraphDestroy", graph)
        return executable

    def synchronise(self, stream=None):
        self.call("cudaStreamSynchronize", stream or self.stream)

    def copy(self, target, source, size, kind, stream=None):
        self.call("cudaMemcpyAsync", target, source, size, kind, stream or self.stream)

    def upload(self, values, stream=None):
        data = values.tobytes() if isinstance(values, np.ndarray) else np.array(values, np.uint32).tobytes()
        staging, memory = self.pin(len(data)), self.allocate(len(data))
        ctypes.memmove(staging, data, len(data))
        self.copy(memory, staging, len(data), TO_DEVICE, stream)
        return memory

    def download(self, memory, count, stream=None):
        staging = self.pin(4 * count)
        self.copy(staging, memory, 4 * count, TO_HOST, stream)
        self.synchronise(stream)
        return view(staging, count).copy()

    def kernel(self, name):
        return self.library.planted_kernel(name.encode())

    def config(self, blocks=1, threads=1, shared=0, stream=None):
        blocks = blocks if isinstance(blocks, tuple) else (blocks, 1, 1)
        return byref(_LaunchConfig(blocks, (threads, 1, 1), shared, stream or self.stream))

    def launch(self, name, target, source, option=0, **config):
        self.call("planted_launch", self.config(**config), self.kernel(name), target, source, option)

    def run(self, name, values, output_words, option=0, **config):
        output = self.allocate(4 * output_words)
        self.launch(name, output, self.upload(values), option, **config)
        return self.download(output, output_words)
