from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.joblist cimport JobList
from fallow.replay.engine.placement cimport Placement
from fallow.replay.engine.workload cimport Workload


cdef class Layout:
    cdef readonly int nodes
    cdef readonly int resources
    cdef readonly const int64_t[:, ::1] capacity
    cdef readonly const int64_t[:, ::1] demand
    cdef readonly const int64_t[:, ::1] share
    cdef readonly const int32_t[::1] width
    cdef readonly const int32_t[::1] group
    cdef readonly const uint8_t[:, ::1] allowed

    cdef int64_t held(self, int shape, int resource, int nth) noexcept nogil


cdef class Machine:
    cdef Workload jobs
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


cdef class Pool(Machine):
    pass
