cimport cython
from libc.stdint cimport int64_t

from fallow.probes.sources cimport Source


@cython.locals(earliest=int64_t)
cpdef int64_t next_due(int64_t due_ns, int64_t began_ns, int64_t now_ns, int64_t interval_ns) noexcept
@cython.locals(nanoseconds=int64_t)
cdef int64_t _now_ns() noexcept
@cython.locals(left_ns=int64_t, ready=cython.int)
cdef bint _interrupted(int orders, int64_t until_ns) noexcept


@cython.final
cdef class Ticker:
    cdef readonly object times, values
    cdef list sources
    cdef int64_t interval_ns, due_ns
    cdef Py_ssize_t ticks_a_frame, width
    cdef int orders
    cdef unsigned char no_gpu
    cdef unsigned char[::1] board
    cdef const unsigned char[::1] gpus
    cdef int64_t[::1] offsets, time_view
    cdef float[::1] value_view, blank

    @cython.locals(tick=Py_ssize_t)
    cpdef Py_ssize_t run(self) except -1
    @cython.locals(nth=Py_ssize_t, source=Source)
    cdef void read(self, Py_ssize_t start)
