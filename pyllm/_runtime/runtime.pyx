# cython: language_level=3, auto_pickle=False, autotestdict=False
"""The per-step path. _runtime.pyi describes its interface."""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_GetContext, PyCapsule_GetName, PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from core cimport *

import numpy as np

from pyllm.errors import ArgumentError, OutOfMemoryError, SamplingError, StateError, _from_status

cdef object INT32 = np.dtype(np.int32), INT64 = np.dtype(np.int64), FLOAT32 = np.dtype(np.float32), empty = np.empty


cdef int check(pyllm_status status) except -1:
    if status != PYLLM_OK:
        raise _from_status(status, pyllm_last_error().decode(errors="replace"))
    return 0


cdef void *unwrap(owner, const char *kind) except NULL:
    """The core's object behind one of pyllm._graph."""
    return PyCapsule_GetPointer(owner._capsule, kind)


cdef void *address(array, int flags=0) except? NULL:
    """Where an array's data is, for as long as the array lives."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | flags)
    cdef void *data = view.buf
    PyBuffer_Release(&view)
    return data


cdef tuple array_shape(const pyllm_layout *layout, int64_t rows):
    cdef list shape = [] if layout.rows == PYLLM_ROWS_NONE else [rows]
    for axis in range(layout.rank):
        shape.append(layout.shape[axis])
    return tuple(shape)


cdef void *checked_address(array, const pyllm_layout *layout, int64_t rows, int flags=0) except? NULL:
    shape, dtype = array_shape(layout, rows), INT32 if layout.type == PYLLM_I32 else FLOAT32
    if not isinstance(array, np.ndarray) or array.dtype != dtype or array.shape != shape:
        found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise ArgumentError(f"expected an array of {dtype} {shape}, not {found}")
    if not array.flags.c_contiguous or (flags & PyBUF_WRITABLE and not array.flags.writeable):
        raise ArgumentError("an array must be contiguous, and writable if it is an output")
    return address(array, flags)


include "memory.pxi"
include "samplers.pxi"
include "sampling.pxi"
include "watcher.pxi"
include "plan.pxi"
