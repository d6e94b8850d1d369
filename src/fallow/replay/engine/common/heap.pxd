cimport cython
from libc.stdint cimport int64_t

cdef enum:
    # An end event is one integer: its time, above this many bits for the job.
    JOB_BITS = 27


@cython.final
cdef class Heap:
    cdef Py_ssize_t count
    cdef int64_t[::1] items

    cdef void push(self, int64_t item) noexcept nogil
    cdef inline void _rise(self, Py_ssize_t hole, int64_t item) noexcept nogil
    @cython.locals(child=Py_ssize_t)
    cdef int64_t pop(self) noexcept nogil
