cimport cython
from libc.stdint cimport int64_t

# Cause, as in inputs.py.
cdef enum:
    NONE = 0
    PREEMPTED = 1
    FAILED_SHARING = 2


@cython.final
cdef class Attempts:
    cdef Py_ssize_t count
    cdef int64_t[:, ::1] rows

    cdef void add(self, int entry, int64_t eligible, int64_t start, int64_t end, int cause) noexcept nogil
