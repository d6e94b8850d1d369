from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t

from fallow.replay.engine.common.layout cimport Layout
from fallow.replay.engine.slurm.ranking cimport Ranking
from fallow.replay.engine.slurm.shared_gpus cimport SharedGpus

cdef enum:
    BOOKED = 0
    MISSED = 1
    # The window has no room for this job, nor for a longer one of its shape.
    HOPELESS = 2
    # How long backfill takes a job of a NoReserve QOS to be.
    NO_RESERVE_S = 60


cdef class Hardware:
    cdef readonly Layout layout
    cdef Ranking running
    cdef readonly SharedGpus shared_gpus
    cdef const int32_t[::1] shape
    cdef const int64_t[::1] limit
    cdef const uint8_t[::1] no_reserve
    cdef object job_class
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

    cdef bint move_to(self, int64_t now) noexcept nogil
    cdef void withdraw(self, int node, int64_t amount) noexcept nogil
    cdef void release(self, int job) noexcept nogil
    cdef void begin_pass(self) noexcept nogil
    cdef bint take(self, int job) noexcept nogil
    cdef bint blocks(self, int job, int partition) noexcept nogil
    cdef void close(self, int partition) noexcept nogil
    cdef bint begin_cycle(self) noexcept nogil
    cdef bint may_start(self, int job) noexcept nogil
    cdef bint book(self, int job) noexcept nogil
    cdef void take_planned(self, int job) noexcept nogil
    cdef int64_t plan_stands_until(self) noexcept nogil
    cdef int64_t _planned_length(self, int job) noexcept nogil
    cdef bint _begin_plan(self) noexcept nogil
    cdef int64_t _longest_now(self, int shape) noexcept nogil
    cdef bint _avoids_reservations(self, int job) noexcept nogil
    cdef int _book(self, int job) noexcept nogil
