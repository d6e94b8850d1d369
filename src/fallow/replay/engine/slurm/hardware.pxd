from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.shared_gpus cimport SharedGpus
from fallow.replay.engine.slurm.ranking cimport Ranking

cdef enum:
    BOOKED = 0
    MISSED = 1
    # The window has no room for this job, nor for a longer one of its shape.
    HOPELESS = 2


cdef class Hardware:
    cdef readonly Layout layout
    cdef Ranking running
    cdef readonly SharedGpus shared_gpus
    cdef const int32_t[::1] shape
    cdef const int64_t[::1] limit
    cdef int64_t resolution
    cdef int64_t window
    cdef int64_t now
    cdef int64_t window_end
    cdef int64_t version
    cdef int64_t cycle_version
    cdef int64_t[::1] longest
    cdef int64_t[::1] longest_at
    cdef int64_t[::1] unplaceable
    cdef int64_t[::1] unplaceable_at

    cdef void withdraw(self, int node, int64_t amount) noexcept nogil
    cdef void release(self, int job) noexcept nogil
    cdef void begin_pass(self) noexcept nogil
    cdef bint take(self, int job) noexcept nogil
    cdef void close(self, int partition) noexcept nogil
    cdef bint begin_cycle(self, int64_t now) noexcept nogil
    cdef bint may_start(self, int job) noexcept nogil
    cdef bint book(self, int job) noexcept nogil
    cdef void take_planned(self, int job, int64_t planned_end) noexcept nogil
    cdef int64_t plan_stands_until(self) noexcept nogil
    cdef bint _begin_plan(self) noexcept nogil
    cdef int64_t _longest_now(self, int shape) noexcept nogil
    cdef int _book(self, int shape, int64_t length) noexcept nogil
