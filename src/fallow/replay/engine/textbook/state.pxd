cimport cython
from libc.stdint cimport int32_t, int64_t

from fallow.replay.engine.common.heap cimport JOB_BITS, Heap
from fallow.replay.engine.textbook.joblist cimport JobList
from fallow.replay.engine.textbook.machine cimport Machine
from fallow.replay.engine.textbook.jobs cimport JobArrays


@cython.final
cdef class EngineState:
    cdef readonly JobArrays jobs
    cdef readonly Machine machine
    cdef int64_t now
    cdef readonly int64_t[::1] start
    cdef readonly int64_t[::1] rank
    cdef readonly int64_t[::1] estimate
    cdef int64_t[::1] planned_end
    cdef Heap ends
    cdef int underestimated
    cdef JobList listed
    cdef int32_t[::1] unlisted_at
    cdef int32_t[::1] unlisted
    cdef int unlisted_count

    cdef void launch(self, int job) noexcept
    cdef int finish(self) noexcept
    cdef JobList running(self)
    cdef int extend(self, int job, int64_t estimate) except -1
