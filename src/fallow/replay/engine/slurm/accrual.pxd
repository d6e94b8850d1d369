cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint8_t

from fallow.replay.engine.slurm.caps cimport FREE, Caps
from fallow.replay.engine.slurm.ranking cimport Ranking

cdef enum:
    TURN_BITS = 36


@cython.final
cdef class Accrual:
    cdef Caps caps
    cdef Ranking line
    cdef int64_t turns
    cdef int64_t[::1] accrued
    cdef uint8_t[::1] ages

    @cython.locals(kind=int64_t)
    cdef void join(self, int job) noexcept nogil
    cdef void leave(self, int job, int64_t now) noexcept nogil
    cdef void fill(self, int64_t now) noexcept nogil
    @cython.locals(kind=int64_t, turn=int64_t, best_turn=int64_t, best=int)
    cdef int _next_in_line(self) noexcept nogil
