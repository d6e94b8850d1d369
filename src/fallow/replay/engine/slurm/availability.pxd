cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.occupancy cimport Occupancy
from fallow.replay.engine.slurm.ranking cimport Ranking
from fallow.replay.engine.slurm.free_nodes cimport FreeNodes

cdef enum:
    REMEMBERED_SHAPES = 64


@cython.final
cdef class Availability:
    cdef Layout layout
    cdef Occupancy occupancy
    cdef Ranking running
    cdef bint drawn
    cdef int64_t beyond
    cdef int32_t[::1] last
    cdef int32_t[::1] following
    cdef int32_t[::1] leaver
    cdef int64_t[::1] time
    cdef int64_t[:, ::1] room
    cdef int64_t[:, ::1] late_room
    cdef FreeNodes free_nodes
    cdef int32_t[::1] remembered
    cdef int32_t[::1] count
    cdef int32_t[:, ::1] nodes
    cdef int64_t[:, ::1] ready

    cdef int forecast(self, int shape, int64_t window_end) noexcept nogil
    @cython.locals(step=int)
    cdef int64_t room_at(self, int node, int resource, int64_t moment) noexcept nogil
    @cython.locals(step=int)
    cdef void _draw(self, int64_t window_end) noexcept nogil
    cdef inline void _add_step(self, int step, int job, int nth) noexcept nogil
    @cython.locals(step=int)
    cdef void _count_gpus(self, int node) noexcept nogil
    @cython.locals(step=int, fits=bint)
    cdef inline int64_t _ready(self, int node, int shape) noexcept nogil
