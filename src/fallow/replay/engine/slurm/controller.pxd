cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t

from fallow.replay.engine.common.heap cimport JOB_BITS
from fallow.replay.engine.slurm.loops cimport BackfillLoop, MainLoop
from fallow.replay.engine.slurm.state cimport ControllerState


@cython.final
cdef class Controller:
    cdef readonly ControllerState state
    cdef MainLoop main
    cdef BackfillLoop backfill
    cdef object jobs
    cdef list eras
    cdef int64_t era_due
    cdef int64_t full_interval
    cdef int64_t backfill_interval
    cdef int64_t full_due
    cdef int64_t backfill_due
    cdef const int64_t[::1] arrival
    cdef const int64_t[::1] cancel_time
    cdef const int32_t[::1] cancel_job
    cdef const int64_t[::1] down_time
    cdef const int32_t[::1] down_node
    cdef const int64_t[::1] down_amount
    cdef readonly int arrived
    cdef int cancels
    cdef int downs

    @cython.locals(now=int64_t)
    cpdef bint advance(self, int steps) except -1
    cdef inline int64_t _next_event(self) noexcept nogil
    @cython.locals(restless=bint)
    cdef inline void _step(self) noexcept nogil
    @cython.locals(changed=bint)
    cdef inline bint _apply_events(self) noexcept nogil
    cdef inline void _wake(self, int64_t earliest) noexcept nogil
    cdef inline int64_t _tick(self, int64_t interval, int64_t earliest) noexcept nogil
