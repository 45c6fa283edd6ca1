# cython: language_level=3, auto_pickle=False, autotestdict=False
"""The per-step path. _runtime.pyi describes its interface."""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from core cimport *

import numpy as np

from pyllm.errors import ArgumentError, SamplingError, StateError, _from_status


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


include "memory.pxi"
include "samplers.pxi"
include "sampling.pxi"
include "plan.pxi"
