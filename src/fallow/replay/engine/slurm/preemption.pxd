cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.slurm.ranking cimport Ranking

# Mode and Right, as in inputs.py.
cdef enum:
    OFF = 0
    CANCEL = 1
    REQUEUE = 2
    SUSPEND = 3

cdef enum:
    NEVER = 0
    ALWAYS = 1
    BY_PRIORITY = 2

cdef enum:
    PRIORITY_BITS = 32
    MOST_PREEMPTIONS = 200


@cython.final
cdef class Preemption:
    cdef bint any
    cdef bint any_by_priority
    cdef bint youngest_first
    cdef int64_t most_priority
    cdef Ranking queue
    cdef Ranking exposed
    cdef const int32_t[::1] shape
    cdef const int32_t[::1] width
    cdef const int32_t[::1] job_class
    cdef const uint8_t[:, ::1] preempts
    cdef const uint8_t[::1] strongest
    cdef const uint8_t[::1] class_mode
    cdef const int64_t[::1] rank
    cdef const int64_t[::1] exempt
    cdef const int64_t[::1] grace
    cdef uint8_t[::1] mode
    cdef uint8_t[::1] suffered

    cdef int class_of(self, int job) noexcept nogil
    cdef int64_t priority(self, int job) noexcept nogil
    cdef int right_of(self, int job) noexcept nogil
    cdef bint is_preemptable(self, int job) noexcept nogil
    cdef void expose(self, int job, int64_t start) noexcept nogil
    cdef void forget(self, int job) noexcept nogil
    cdef int takes(self, int preemptor, int victim) noexcept nogil
