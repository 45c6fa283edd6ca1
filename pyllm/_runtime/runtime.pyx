# cython: language_level=3, auto_pickle=False, autotestdict=False
"""The per-step path. _runtime.pyi describes its interface."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint64_t

from core cimport *

import numpy as np

from pyllm.errors import ArgumentError, StateError, _from_status


cdef int check(pyllm_status status) except -1:
    if status != PYLLM_OK:
        raise _from_status(status, pyllm_last_error().decode(errors="replace"))
    return 0


cdef void *unwrap(owner, const char *kind) except NULL:
    """The core's object behind one of pyllm._graph."""
    return PyCapsule_GetPointer(owner._capsule, kind)


include "memory.pxi"
include "plan.pxi"
include "sampler.pxi"
