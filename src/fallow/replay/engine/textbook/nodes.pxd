cimport cython
from libc.stdint cimport int64_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.textbook.joblist cimport JobList
from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.textbook.machine cimport Machine
from fallow.replay.engine.textbook.placement cimport Placement
from fallow.replay.engine.textbook.jobs cimport JobArrays

cdef enum:
    NOW = 0
    THEN = 1


@cython.final
cdef class NodeMachine(Machine):
    cdef int64_t[:, :, ::1] room
    cdef int64_t[:, ::1] refused_at
    cdef int64_t epoch
    cdef int reserved_shape
    cdef int spare
    cdef Heap choices

    @cython.locals(costly=int64_t, harmless=int, unbeatable=int)
    cdef int _choose(self, int job, int when) except -1
    cdef inline bint _hosts(self, int when, int node, int shape) noexcept
    cdef inline bint _spoils_reservation(self, int node, int shape) noexcept
    cdef inline void _add(self, int when, int job, int sign) noexcept
    cdef inline void _add_then(self, int job, int sign) noexcept
