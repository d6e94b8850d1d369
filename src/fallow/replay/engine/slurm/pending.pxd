cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.slurm.accrual cimport Accrual
from fallow.replay.engine.slurm.priorities cimport Priorities

cdef enum:
    UNRELEASED = 0
    BEHIND_TASKS = 1
    QUEUED = 2
    GONE = 3


@cython.final
cdef class Pending:
    cdef Priorities priorities
    cdef Accrual accrual
    cdef readonly int count
    cdef uint8_t[::1] status
    cdef int32_t[::1] waiting_in
    cdef int64_t[::1] submit
    cdef int64_t[::1] eligible
    cdef int64_t[::1] accrued
    cdef const int32_t[::1] first
    cdef const int32_t[::1] partition
    cdef const int32_t[::1] array
    cdef const int32_t[::1] throttle
    cdef int32_t[::1] next_task
    cdef int32_t[::1] head_task
    cdef int32_t[::1] last_task
    cdef int32_t[::1] waiting_tasks
    cdef int32_t[::1] running_tasks
    cdef int64_t[::1] opened_at
    cdef bint any_depend
    cdef int32_t[::1] unmet
    cdef int32_t[::1] unended
    cdef const int32_t[::1] awaited_offset
    cdef const int32_t[::1] awaited
    cdef const int32_t[::1] dependent_offset
    cdef const int32_t[::1] dependent

    cdef void arrive(self, int job, int64_t now) noexcept nogil
    cdef void release(self, int job, int64_t now) noexcept nogil
    cdef void start(self, int job, int64_t now) noexcept nogil
    cdef bint cancel(self, int job, int64_t now) noexcept nogil
    cdef void stop(self, int job, int64_t now) noexcept nogil
    cdef void resubmit(self, int job, int64_t now, int64_t delay) noexcept nogil
    cdef void end(self, int job, int64_t now) noexcept nogil
    cdef int startable_tasks(self, int job) noexcept nogil
    @cython.locals(entry=int)
    cdef int entries_end(self, int job) noexcept nogil
    cdef void _leave(self, int job, int64_t now) noexcept nogil
    cdef void _enqueue(self, int job) noexcept nogil
    cdef void _advance(self, int array) noexcept nogil
