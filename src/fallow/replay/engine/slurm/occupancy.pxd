cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.machine cimport Layout
from fallow.replay.engine.slurm.cards cimport Cards
from fallow.replay.engine.slurm.ranking cimport Ranking

cdef enum:
    REMEMBERED_SHAPES = 64


@cython.final
cdef class Occupancy:
    cdef Layout layout
    cdef Ranking running
    cdef Cards cards
    cdef const int32_t[::1] shape
    cdef int64_t[:, ::1] room
    cdef int64_t[::1] down
    cdef readonly int64_t[::1] offset
    cdef readonly int32_t[::1] assigned
    cdef bint listed
    cdef int32_t[::1] owner
    cdef int32_t[::1] first
    cdef int32_t[::1] following
    cdef int64_t[::1] missing
    cdef int32_t[::1] remembered
    cdef int64_t[:, ::1] ready

    cdef bint hosts(self, int node, int shape) noexcept nogil
    cdef void add(self, int job, int sign) noexcept nogil
    cdef int forecast(self, int shape) noexcept nogil
    cdef int64_t room_at(self, int node, int resource, int64_t moment) noexcept nogil
    cdef void _list_jobs(self) noexcept nogil
    @cython.locals(lacking=bint, copy=int)
    cdef int64_t _ready(self, int node, int shape) noexcept nogil
