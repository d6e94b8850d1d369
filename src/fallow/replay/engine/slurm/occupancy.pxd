cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.ranking cimport Ranking
from fallow.replay.engine.slurm.shared_gpus cimport SharedGpus


@cython.final
cdef class Occupancy:
    cdef Layout layout
    cdef SharedGpus shared_gpus
    cdef Ranking running
    cdef const int32_t[::1] shape
    cdef const uint8_t[::1] lent
    cdef int64_t[:, ::1] room
    cdef int64_t[:, ::1] paused
    cdef int64_t[::1] down
    cdef readonly int64_t[::1] offset
    cdef readonly int32_t[::1] assigned
    cdef int32_t[::1] holder
    cdef int64_t[::1] first_seat
    cdef int64_t[::1] next_seat

    cdef void add(self, int job, int sign) noexcept nogil
    @cython.locals(before=int64_t, after=int64_t)
    cdef void link(self, int job) noexcept nogil
    @cython.locals(before=int64_t)
    cdef void unlink(self, int job) noexcept nogil
    cdef void pause(self, int job, int sign) noexcept nogil
    cdef bint can_resume(self, int job) noexcept nogil
