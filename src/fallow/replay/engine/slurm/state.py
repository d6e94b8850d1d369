"""A job's runs: their start, their preemption and their end. The event loop and the two scheduling loops share this."""

from typing import TYPE_CHECKING

import cython
import numpy as np

from fallow.replay.engine.common.heap import Heap
from fallow.replay.engine.slurm.attempts import Attempts
from fallow.replay.engine.slurm.caps import Caps
from fallow.replay.engine.slurm.hardware import Hardware
from fallow.replay.engine.slurm.inputs import Era, Jobs, Shares
from fallow.replay.engine.slurm.job_speeds import JobSpeeds
from fallow.replay.engine.slurm.nodes import Nodes
from fallow.replay.engine.slurm.pending import Pending
from fallow.replay.engine.slurm.ranking import Ranking

if TYPE_CHECKING:
    JOB_BITS: int
    IDLE: int
    RUNNING: int
    IN_GRACE: int
    SUSPENDED: int
    DELAYED: int
    ENDS_IN_GRACE: int
    NONE: int
    PREEMPTED: int
    FAILED_SHARING: int
    NEVER: int
    OFF: int
    REQUEUE: int
    SUSPEND: int


class ControllerState:
    """`start` and `end` are those of an entry's run, and -1 for one in `attempts`. Schedulers may not look at `end`.

    A timer is a time above an entry: its end, the end of its exempt time, or its return after a requeue. Timers that
    have moved stay in the heap. Only `nodes` can preempt, and `suspended` is keyed by when that happened.
    A job last tried to preempt at `preempting_at`, and one last became preemptable at `exposed_at`.
    """

    def __init__(self, jobs: Jobs, hardware: Hardware, pending: Pending, caps: Caps, shares: Shares | None) -> None:
        count = len(jobs.arrival)
        if count >> JOB_BITS:
            raise ValueError(f"one replay holds fewer than {1 << JOB_BITS:,} jobs")
        self.now = 0
        self.starts = 0
        self.preempting_at = -1
        self.exposed_at = -1
        self.hardware = hardware
        if isinstance(hardware, Nodes):
            self.nodes = hardware
            self.preemption = self.nodes.preemption
        self.pending = pending
        self.priorities = self.pending.priorities
        self.queue = self.priorities.queue
        self.suspended = Ranking(count)
        self.caps = caps
        # A sharing job moves its neighbours' ends when it starts and when it ends.
        self.timers_a_step = 1 + (shares.slots_per_gpu if shares else 0)
        self.timers = Heap(1024)
        self.attempts = Attempts()
        self.start, self.end = np.full((2, count), -1, np.int64)
        self.phase, self.signalled = np.zeros((2, count), np.uint8)
        self.may_kill_at = np.zeros(count, np.int64)
        if shares and self.hardware.shared_gpus is not None:
            self.gpu_of = self.hardware.shared_gpus.gpu_of
            self.job_speeds = JobSpeeds(jobs, shares, self.timers, np.asarray(self.end))
            self.slots = shares.slots
            self.whole_shape = shares.whole_shape
            self.whole_run = shares.whole_run
        self.shape = jobs.shape
        self.run = jobs.run
        self.limit = jobs.limit
        self.user = jobs.user
        self.partition = jobs.partition
        self.first = jobs.first
        self.requeues = jobs.requeues

    def configure(self, era: Era) -> None:
        half_life_s = era.settings.half_life_s
        decay = 0.5 ** (float(self.priorities.period) / half_life_s) if half_life_s else 1.0
        self.requeue_delay = era.settings.requeue_delay_s + 1
        self.preempt_pause = era.settings.preempt_pause_s
        self.ends_in_grace_count = era.settings.ends_in_grace_count
        self.signal_outlasts_run = era.settings.signal_outlasts_run
        self.hardware.configure(era)
        self.caps.configure(era.caps, era.spent, decay)
        if self.pending.accrual is not None:
            self.pending.accrual.caps.configure(era.accrual_caps, np.zeros(len(era.accrual_caps)), 1.0)
            self.pending.accrual.fill(self.now)
        self.priorities.configure(era, decay)
        if self.preemption is not None:
            # The order in which victims are tried may have changed.
            for entry in np.flatnonzero(np.asarray(self.preemption.mode) != OFF).tolist():
                mode = self.preemption.mode[entry]
                self.preemption.forget(entry)
                self.preemption.expose(entry, self.start[entry])
                self.preemption.mode[entry] = mode

    def launch(self, entry: int) -> None:
        """Start a job that has taken its resources."""
        self.starts += 1
        self.pending.start(self.first[entry], self.now)
        self.start[entry] = self.now
        self.phase[entry] = RUNNING
        if self._shares(entry):
            self._make_room_for_timers()
            self.job_speeds.join(entry, self.gpu_of[entry], self.now, self.limit[entry])
        else:
            self.end[entry] = self.now + self.run[entry]
            self._set_timer(entry, self.end[entry])
        self.caps.add(entry, self.now)
        self.priorities.charge(entry, self.now, 1)
        self._expose_when_due(entry)

    def is_preemptor(self, entry: int) -> bool:
        return self.preemption is not None and self.preemption.right_of(entry) != NEVER

    def preempt(self, entry: int) -> bool:
        """Displace jobs, after `Nodes.could_preempt`. True if it only had to suspend them, and so has its resources."""
        self.preempting_at = self.now
        self.nodes.victims.choose(entry)
        kills = False
        for at in range(self.nodes.victims.count):
            kills |= self.preemption.mode[self.nodes.victims.jobs[at]] != SUSPEND
        if not kills:
            for at in range(self.nodes.victims.count):
                self._suspend(self.nodes.victims.jobs[at])
            self.nodes.seat_chosen(entry)
        elif self.now >= self.may_kill_at[self.first[entry]]:
            self.may_kill_at[self.first[entry]] = self.now + self.preempt_pause
            for at in range(self.nodes.victims.count):
                self._kill(self.nodes.victims.jobs[at])
        return not kills

    def fire_timer(self) -> bool:
        """Handle the next timer. True if that is an event after which Slurm schedules."""
        entry = self.timers.pop() & ((1 << JOB_BITS) - 1)
        phase = self.phase[entry]
        if phase in (RUNNING, IN_GRACE, ENDS_IN_GRACE) and self.end[entry] == self.now:
            self._finish(entry)
            return True
        if phase == DELAYED and self.pending.eligible[entry] == self.now:
            self.phase[entry] = IDLE
            self.pending.release(entry, self.now)
            return True
        if phase == RUNNING and self.preemption is not None and self.preemption.mode[entry] == OFF:
            self._expose_when_due(entry)
        return False

    def _set_timer(self, entry: int, time: int) -> None:
        self._make_room_for_timers()
        self.timers.push(time << JOB_BITS | entry)

    def _make_room_for_timers(self) -> None:
        if self.timers.count + self.timers_a_step >= self.timers.items.shape[0]:
            with cython.gil:
                self.timers.items = np.tile(self.timers.items, 2)

    def _shares(self, entry: int) -> bool:
        return bool(self.job_speeds is not None and self.slots[entry] > 0)

    def _expose_when_due(self, entry: int) -> None:
        if self.preemption is None or not self.preemption.any or not self.preemption.is_preemptable(entry):
            return
        job_class = self.preemption.class_of(entry)
        if self._shares(entry) and self.preemption.class_mode[job_class] == SUSPEND:
            return
        due = self.start[entry] + self.preemption.exempt[job_class]
        if due <= self.now:
            self.exposed_at = self.now
            self.preemption.expose(entry, self.start[entry])
            self.nodes.touch(entry)
        else:
            self._set_timer(entry, due)

    def _kill(self, victim: int) -> None:
        if self.phase[victim] != RUNNING or self.preemption.mode[victim] == SUSPEND:
            return
        grace = self.preemption.grace[self.preemption.class_of(victim)]
        end = self.now + max(1, grace)
        self.preemption.suffered[victim] += 1
        self.signalled[self.first[victim]] |= grace > 0
        self.nodes.replan(victim, min(end, self.hardware.running.key[victim]))
        if self._shares(victim):
            self.job_speeds.cut_at[victim] = min(end, self.job_speeds.cut_at[victim])
        self.phase[victim] = IN_GRACE if end <= self.end[victim] else ENDS_IN_GRACE
        if end < self.end[victim]:
            self.end[victim] = end
            self._set_timer(victim, end)

    def _suspend(self, victim: int) -> None:
        if self.phase[victim] == RUNNING:
            self.phase[victim] = SUSPENDED
            self.suspended.insert(victim, self.now)
            self.nodes.occupancy.pause(victim, 1)
            self.priorities.charge(victim, self.now, -1)

    def _resume_all(self) -> None:
        at = self.suspended.head
        while at < self.suspended.tail:
            entry = self.suspended.jobs[at]
            at += 1
            if self.nodes.occupancy.can_resume(entry):
                self.suspended.remove(entry)
                self.phase[entry] = RUNNING
                self.nodes.occupancy.pause(entry, -1)
                self.priorities.charge(entry, self.now, 1)
                paused = self.now - self.suspended.key[entry]
                self.nodes.replan(entry, self.hardware.running.key[entry] + paused)
                self.end[entry] += paused
                self._set_timer(entry, self.end[entry])

    def _finish(self, entry: int) -> None:
        job = self.first[entry]
        cause = NONE
        reruns = False
        if self.phase[entry] == IN_GRACE or (self.signalled[job] and self.ends_in_grace_count):
            cause = PREEMPTED
            reruns = self.preemption.class_mode[self.preemption.class_of(entry)] == REQUEUE and self.requeues[entry]
        self.signalled[job] &= self.phase[entry] == IN_GRACE and self.signal_outlasts_run
        self.phase[entry] = IDLE
        self.hardware.release(entry)
        self.caps.remove(entry, self.start[entry], self.now)
        self.priorities.charge(entry, self.now, -1)
        if self._shares(entry):
            self._make_room_for_timers()
            is_done = self.job_speeds.leave(entry, self.gpu_of[entry], self.now)
            if cause == NONE and not is_done and self.whole_shape[entry] >= 0:
                cause = FAILED_SHARING
                reruns = True
        self._resume_all()
        self.pending.stop(job, self.now)
        if cause != NONE:
            self.attempts.add(entry, self.pending.eligible[job], self.start[entry], self.now, cause)
            self.start[entry] = -1
        if reruns:
            self._rerun(job, cause)
        else:
            self.pending.end(job, self.now)

    def _rerun(self, job: int, cause: int) -> None:
        if cause == PREEMPTED:
            self.pending.resubmit(job, self.now, self.requeue_delay)
            self.phase[job] = DELAYED
            self._set_timer(job, self.now + self.requeue_delay)
            return
        for entry in range(job, self.pending.entries_end(job)):
            if self.whole_shape[entry] >= 0:
                self.slots[entry] = 0
                self.shape[entry] = self.whole_shape[entry]
                self.run[entry] = self.whole_run[entry]
        self.pending.resubmit(job, self.now, 0)
        self.pending.release(job, self.now)
