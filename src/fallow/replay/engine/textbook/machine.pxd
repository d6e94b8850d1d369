from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.textbook.joblist cimport JobList
from fallow.replay.engine.textbook.placement cimport Placement
from fallow.replay.engine.textbook.jobs cimport JobArrays


cdef class Machine:
    cdef JobArrays jobs
    cdef readonly Layout layout
    cdef Placement placement
    cdef int64_t free
    cdef int64_t extra
    cdef readonly int64_t[::1] offset
    cdef readonly int32_t[::1] assigned

    cdef int take(self, int job) except -1
    cdef int take_beside_reservation(self, int job) except -1
    cdef void take_assigned(self, int job) noexcept
    cdef void release(self, int job) noexcept
    cdef int64_t reserve(self, int job, JobList running) noexcept


cdef class PoolMachine(Machine):
    pass
