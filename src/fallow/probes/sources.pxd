cimport cython
from libc.stdint cimport uint32_t, uint64_t

ctypedef int (*Function)(size_t, size_t, size_t) noexcept


@cython.final
cdef class Call:
    cdef object keep_alive
    cdef Function function
    cdef size_t first, second, third

    cpdef bint fails(self) noexcept


cdef class Source:
    cpdef void fill(self, float[::1] values, Py_ssize_t at)


cdef class Polled(Source):
    cdef object read
    cdef Py_ssize_t first

    cpdef void fill(self, float[::1] values, Py_ssize_t at)


cdef class Gauge(Source):
    cdef Call call
    cdef Py_ssize_t column
    cdef double scale
    cdef bint is_wide
    cdef const uint32_t[::1] status, narrow
    cdef const uint64_t[::1] wide

    cpdef void fill(self, float[::1] values, Py_ssize_t at)


@cython.final
cdef class Turn:
    cdef Call take, compute
    cdef Py_ssize_t stride
    cdef const uint32_t[::1] statuses
    cdef const double[::1] results


cdef class Window(Source):
    cdef Turn turn, other_turn
    cdef const unsigned char[::1] columns
    cdef Py_ssize_t count
    cdef bint zeros_are_stale, has_start

    @cython.locals(turn=Turn, had_start=cython.bint, nth=Py_ssize_t)
    cpdef void fill(self, float[::1] values, Py_ssize_t at)
    @cython.locals(marked=cython.bint, nth=Py_ssize_t, value=cython.double)
    cdef bint is_stale(self, Turn turn) noexcept
