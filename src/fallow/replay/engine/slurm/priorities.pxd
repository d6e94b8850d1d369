cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.slurm.fairtree cimport FairTree
from fallow.replay.engine.slurm.ranking cimport Ranking


@cython.final
cdef class Priorities:
    cdef readonly Ranking queue
    cdef readonly FairTree tree
    cdef bint charges
    cdef double weight_age
    cdef double weight_fair_share
    cdef int64_t max_age
    cdef int64_t period
    cdef int64_t due
    cdef int64_t calculated_at
    cdef const int64_t[::1] accrued
    cdef const int32_t[::1] first
    cdef const int32_t[::1] tier
    cdef const double[::1] fixed

    cdef void admit(self, int entry) noexcept nogil
    cdef void charge(self, int entry, int64_t now, int sign) noexcept nogil
    cdef bint recalculate(self, int64_t now) noexcept nogil
    cdef bint _reorder(self) noexcept nogil
    @cython.locals(priority=double, age=int64_t, whole=int64_t, tier=int64_t)
    cdef inline int64_t _key(self, int entry) noexcept nogil
