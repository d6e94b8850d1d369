cimport cython
from libc.stdint cimport int32_t, int64_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.candidates cimport Candidates
from fallow.replay.engine.slurm.occupancy cimport Occupancy


@cython.final
cdef class Selector:
    cdef Layout layout
    cdef Occupancy occupancy
    cdef Candidates candidates
    cdef int cpus
    cdef int unit
    cdef int count
    cdef bint least_loaded
    cdef const int64_t[::1] size
    cdef const int64_t[::1] weight
    cdef int32_t[::1] nodes
    cdef int64_t[::1] free
    cdef int32_t[::1] chosen

    cdef void begin(self, int shape) noexcept nogil
    cdef void offer(self, int node, int free) noexcept nogil
    cdef void offer_listed(self, int shape) noexcept nogil
    cdef void choose(self, int width) noexcept nogil
    @cython.locals(picked=int)
    cdef void choose_busy(self, int width) noexcept nogil
    cdef void _choose_least_loaded(self, int width) noexcept nogil
    @cython.locals(free=int64_t, best_free=int64_t, enough=bint, best_enough=bint, begin=int, end=int, best=int, best_end=int)
    cdef int _choose_run(self, int picked, int wanted) noexcept nogil
