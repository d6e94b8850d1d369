cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.common.heap cimport Heap
from fallow.replay.engine.slurm.caps cimport Caps
from fallow.replay.engine.slurm.hardware cimport Hardware
from fallow.replay.engine.slurm.job_speeds cimport JobSpeeds
from fallow.replay.engine.slurm.priorities cimport Priorities
from fallow.replay.engine.slurm.ranking cimport Ranking
from fallow.replay.engine.common.heap cimport JOB_BITS


@cython.final
cdef class ControllerState:
    cdef int64_t now
    cdef readonly Hardware hardware
    cdef readonly Priorities priorities
    cdef Ranking queue
    cdef Caps caps
    cdef Heap ends
    cdef readonly JobSpeeds job_speeds
    cdef const int32_t[::1] gpu_of
    cdef int64_t[::1] accrued
    cdef const int64_t[::1] run
    cdef const int64_t[::1] limit
    cdef const int32_t[::1] user
    cdef const int32_t[::1] partition
    cdef readonly int64_t[::1] start
    cdef readonly int64_t[::1] end
    cdef uint8_t[::1] has_ended
    cdef readonly int32_t[::1] waiting_in

    cdef void admit(self, int job) noexcept nogil
    cdef void dequeue(self, int job) noexcept nogil
    cdef int64_t planned_end(self, int job) noexcept nogil
    cdef void launch(self, int job) noexcept nogil
    cdef void finish(self) noexcept nogil
    cdef void _drop_moved_ends(self) noexcept nogil
