cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from fallow.replay.engine.common.heap cimport JOB_BITS, Heap
from fallow.replay.engine.slurm.attempts cimport FAILED_SHARING, NONE, PREEMPTED, Attempts
from fallow.replay.engine.slurm.caps cimport Caps
from fallow.replay.engine.slurm.hardware cimport Hardware
from fallow.replay.engine.slurm.job_speeds cimport JobSpeeds
from fallow.replay.engine.slurm.nodes cimport Nodes
from fallow.replay.engine.slurm.pending cimport Pending
from fallow.replay.engine.slurm.preemption cimport NEVER, OFF, REQUEUE, SUSPEND, Preemption
from fallow.replay.engine.slurm.priorities cimport Priorities
from fallow.replay.engine.slurm.ranking cimport Ranking

cdef enum:
    IDLE = 0
    RUNNING = 1
    IN_GRACE = 2
    SUSPENDED = 3
    DELAYED = 4
    ENDS_IN_GRACE = 5


@cython.final
cdef class ControllerState:
    cdef int64_t now
    cdef int64_t starts
    cdef int64_t preempting_at
    cdef int64_t exposed_at
    cdef int64_t requeue_delay
    cdef int64_t preempt_pause
    cdef bint ends_in_grace_count
    cdef bint signal_outlasts_run
    cdef uint8_t[::1] signalled
    cdef readonly Hardware hardware
    cdef Nodes nodes
    cdef Preemption preemption
    cdef readonly Pending pending
    cdef Priorities priorities
    cdef Ranking queue
    cdef Ranking suspended
    cdef Caps caps
    cdef Heap timers
    cdef int timers_a_step
    cdef readonly Attempts attempts
    cdef readonly JobSpeeds job_speeds
    cdef const int32_t[::1] gpu_of
    cdef int32_t[::1] slots
    cdef const int32_t[::1] whole_shape
    cdef const int64_t[::1] whole_run
    cdef int32_t[::1] shape
    cdef int64_t[::1] run
    cdef const int64_t[::1] limit
    cdef const int32_t[::1] user
    cdef const int32_t[::1] partition
    cdef const int32_t[::1] first
    cdef const uint8_t[::1] requeues
    cdef uint8_t[::1] phase
    cdef int64_t[::1] may_kill_at
    cdef readonly int64_t[::1] start
    cdef readonly int64_t[::1] end

    cdef void launch(self, int entry) noexcept nogil
    cdef bint is_preemptor(self, int entry) noexcept nogil
    @cython.locals(kills=bint)
    cdef bint preempt(self, int entry) noexcept nogil
    cdef bint fire_timer(self) noexcept nogil
    cdef void _set_timer(self, int entry, int64_t time) noexcept nogil
    cdef void _make_room_for_timers(self) noexcept nogil
    cdef inline bint _shares(self, int entry) noexcept nogil
    cdef void _expose_when_due(self, int entry) noexcept nogil
    cdef void _kill(self, int victim) noexcept nogil
    cdef void _suspend(self, int victim) noexcept nogil
    cdef void _resume_all(self) noexcept nogil
    @cython.locals(cause=int, reruns=bint, is_done=bint)
    cdef void _finish(self, int entry) noexcept nogil
    cdef void _rerun(self, int job, int cause) noexcept nogil
