cimport cython
from libc.stdint cimport INT64_MAX, int64_t

from fallow.replay.engine.backfill cimport Backfill
from fallow.replay.engine.estimates cimport Estimator
from fallow.replay.engine.orders cimport QueueOrder
from fallow.replay.engine.state cimport JOB_BITS, State
from fallow.replay.engine.workload cimport Workload


@cython.final
cdef class Engine:
    cdef Workload jobs
    cdef readonly State state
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
