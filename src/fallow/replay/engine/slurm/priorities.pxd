cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.slurm.fairtree cimport FairTree
from fallow.replay.engine.slurm.ranking cimport Ranking


@cython.final
cdef class Priorities:
    cdef Ranking queue
    cdef readonly FairTree tree
    cdef double weight_age
    cdef double weight_fair_share
    cdef int64_t max_age
    cdef int64_t period
    cdef int64_t due
    cdef int64_t[::1] accrued
    cdef const int32_t[::1] tier
    cdef const double[::1] fixed

    cdef void admit(self, int job, int64_t now) noexcept nogil
    cdef void charge(self, int job, int64_t now, int sign) noexcept nogil
    cdef bint recalculate(self, int64_t now) noexcept nogil
    @cython.locals(priority=double, whole=int64_t, tier=int64_t)
    cdef inline int64_t _key(self, int job, int64_t now) noexcept nogil
