cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memmove

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.hardware cimport BOOKED, HOPELESS, Hardware


@cython.final
cdef class Pools(Hardware):
    cdef bint planned
    cdef int64_t[::1] free
    cdef int64_t[::1] smallest
    cdef int32_t[::1] steps
    cdef int64_t[:, ::1] times
    cdef int64_t[:, ::1] levels

    cdef inline bint _has_room(self, int pool, int64_t size) noexcept nogil
    cdef void _draw_profiles(self) noexcept nogil
    cdef void _subtract(self, int pool, int first, int64_t end, int64_t size) noexcept nogil
