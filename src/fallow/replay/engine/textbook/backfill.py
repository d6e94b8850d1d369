"""Backfill rules: which waiting jobs start now."""

from typing import TYPE_CHECKING

from fallow.replay.engine.textbook.joblist import JobList
from fallow.replay.engine.textbook.state import EngineState

if TYPE_CHECKING:
    INT64_MAX: int


class Backfill:
    """No backfill: start the head of the queue while it fits.

    The engine reports every end and arrival of one second, then calls `schedule` once. It also calls it at `wake_at`.
    """

    def __init__(self, state: EngineState) -> None:
        self.state = state
        self.queue = JobList(state.rank, state.jobs.size, state.estimate)
        self.wake_at = INT64_MAX

    def admit(self, job: int) -> int:
        return self.enqueue(job)

    def ended(self, job: int) -> int:
        return 0

    def overran(self, job: int, old_end: int) -> int:
        """A running job has passed `old_end`, and now has a later planned end."""
        return 0

    def schedule(self) -> int:
        while self.queue.count and self.state.machine.take(self.queue.head):
            self.state.launch(self.queue.head)
            self.dequeue(self.queue.head)
        return 0

    def enqueue(self, job: int) -> int:
        return self.queue.insert(job)

    def dequeue(self, job: int) -> int:
        self.queue.remove(job)
        return 0


class Easy(Backfill):
    """EASY: the blocked head of the queue gets a reservation, and any other job may start if it does not delay that.

    While `settled`, no waiting job can start and the reservation stands, so only a new arrival needs a look.
    `shadow` is when the reservation is due. It is -1 until a backfill candidate needs it.
    """

    def __init__(self, state: EngineState) -> None:
        Backfill.__init__(self, state)
        self.candidates = self.queue
        self.settled = True
        self.shadow = -1

    def admit(self, job: int) -> int:
        alone = job + 1 == self.state.jobs.count or self.state.jobs.arrival[job + 1] != self.state.now
        if not (self.settled and alone) or (
            self.queue.count and self.state.rank[job] < self.state.rank[self.queue.head]
        ):
            self.settled = False
        elif self.state.jobs.size[job] <= self.state.machine.free and (
            self._backfills(job) if self.queue.count else self.state.machine.take(job)
        ):
            self.state.launch(job)
            return 0
        return self.enqueue(job)

    def ended(self, job: int) -> int:
        self.settled = not self.queue.count
        self.shadow = -1
        return 0

    def overran(self, job: int, old_end: int) -> int:
        self.settled = False
        return 0

    def schedule(self) -> int:
        return 0 if self.settled else self._settle()

    def _settle(self) -> int:
        self.settled = True
        self.shadow = -1
        Backfill.schedule(self)
        if self.queue.count < 2:
            return 0
        machine = self.state.machine
        self.candidates.rewind()
        job = self.candidates.next_within(machine.free, machine.free, 0)
        while job >= 0:
            if self._backfills(job):
                self.candidates.remove_current()
                if self.candidates is not self.queue:
                    self.queue.remove(job)
                self.state.launch(job)
            job = self.candidates.next_within(machine.free, machine.extra, self.shadow - self.state.now)
        return 0

    def _backfills(self, job: int) -> bool:
        """Take the job's resources, if that does not delay the head."""
        if self.shadow < 0:
            self.shadow = self.state.machine.reserve(self.queue.head, self.state.running())
        if self.state.now + self.state.estimate[job] <= self.shadow:
            return self.state.machine.take(job)
        return self.state.machine.take_beside_reservation(job)


class ShortestFirst(Easy):
    """EASY that tries the jobs with the shortest estimates first."""

    def __init__(self, state: EngineState) -> None:
        Easy.__init__(self, state)
        self.candidates = JobList(state.estimate, state.jobs.size, state.estimate)

    def enqueue(self, job: int) -> int:
        self.candidates.insert(job)
        return self.queue.insert(job)

    def dequeue(self, job: int) -> int:
        self.candidates.remove(job)
        self.queue.remove(job)
        return 0
