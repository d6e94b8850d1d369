cimport cython
from libc.math cimport ceil
from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.common.heap cimport JOB_BITS


@cython.final
cdef class JobSpeeds:
    cdef Heap ends
    cdef int64_t[::1] end
    cdef const int64_t[::1] work
    cdef const double[::1] busy
    cdef const double[::1] pace
    cdef const int32_t[::1] user
    cdef const uint8_t[::1] fails
    cdef const double[:, ::1] terms
    cdef int32_t[::1] count
    cdef int32_t[:, ::1] members
    cdef int64_t[::1] settled_at
    cdef int64_t[::1] cut_at
    cdef double[::1] speed
    cdef readonly double[::1] done
    cdef readonly double[::1] gpu_s
    cdef readonly uint8_t[::1] at_risk

    cdef void join(self, int job, int gpu, int64_t now, int64_t limit) noexcept nogil
    @cython.locals(at=int)
    cdef bint leave(self, int job, int gpu, int64_t now) noexcept nogil
    cdef void _settle(self, int gpu, int64_t now) noexcept nogil
    @cython.locals(load=double, added=double, mixed=bint, within=int, end=int64_t, needs=int64_t)
    cdef void _adjust(self, int gpu, int64_t now) noexcept nogil
