cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from fallow.replay.engine.textbook.backfill cimport Backfill
from fallow.replay.engine.textbook.estimates cimport Estimator
from fallow.replay.engine.textbook.orders cimport QueueOrder
from fallow.replay.engine.common.heap cimport JOB_BITS
from fallow.replay.engine.textbook.state cimport EngineState
from fallow.replay.engine.textbook.jobs cimport JobArrays


@cython.final
cdef class Engine:
    cdef JobArrays jobs
    cdef readonly EngineState state
    cdef QueueOrder order
    cdef Estimator estimator
    cdef readonly Backfill backfill
    cdef bint ranks
    cdef bint estimates
    cdef int arrived
    cdef readonly int finished

    cpdef int advance(self, int steps) except -1
    cdef inline int64_t _next_event(self) noexcept
    cdef inline int _end_jobs(self) except -1
    cdef inline int _correct_overruns(self) except -1
    cdef inline int _admit_jobs(self) except -1
