"""The cluster's interface to the two scheduling loops. `Nodes` and `Pools` implement it."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.inputs import Era, Jobs, Shapes
from fallow.replay.engine.slurm.ranking import Ranking
from fallow.replay.engine.slurm.shared_gpus import SharedGpus

if TYPE_CHECKING:
    INT64_MAX: int
    BOOKED: int
    HOPELESS: int
    NO_RESERVE_S: int


class Hardware:
    """`running` holds the running jobs by planned end. `version` counts the changes to backfill's plan.

    Each cycle makes a new plan, which only fills up. So a job that cannot start or be booked stays so for that cycle.
    """

    def __init__(self, jobs: Jobs, layout: Layout, shapes: Shapes, shared_gpus: SharedGpus | None) -> None:
        self.layout = layout
        self.shared_gpus = shared_gpus
        self.running = Ranking(len(jobs.arrival))
        self.shape = jobs.shape
        self.limit = jobs.limit
        self.job_class = shapes.job_class
        self.now = 0
        self.window_end = 0
        self.version = 0
        self.cycle_version = 0
        # For each shape: the longest job that can start now, and the shortest for which the window has no room.
        self.longest, self.longest_at, self.unplaceable, self.unplaceable_at = np.zeros(
            (4, layout.width.shape[0]), np.int64
        )

    def configure(self, era: Era) -> None:
        self.resolution = era.settings.bf_resolution_s
        self.window = era.settings.bf_window_s
        self.no_reserve = era.classes.no_reserve[self.job_class]

    def move_to(self, now: int) -> bool:
        """Set the time. True if its passing alone may let a job start, so that no timer can be skipped."""
        self.now = now
        return False

    def withdraw(self, node: int, amount: int) -> None:
        """Take capacity out of service, or put it back. Jobs that run on it go on."""

    def release(self, job: int) -> None:
        pass

    def begin_pass(self) -> None:
        """Open every partition, for a pass of the main loop."""

    def take(self, job: int) -> bool:
        """Give the job its resources and add it to `running`, if they are free and open."""
        return False

    def blocks(self, job: int, partition: int) -> bool:
        """Whether a job that could not start holds back the jobs behind it."""
        return True

    def close(self, partition: int) -> None:
        """Keep the partition's nodes from all jobs for the rest of this pass."""

    def begin_cycle(self) -> bool:
        """Start an empty plan. False if too little is free for any job."""
        self.window_end = (self.now + self.window) // self.resolution * self.resolution
        self.version += 1
        self.cycle_version = self.version
        return self._begin_plan()

    def may_start(self, job: int) -> bool:
        """Whether the job fits now, and would end before the bookings so far need its resources."""
        shape = self.shape[job]
        length = self._planned_length(job)
        if self.longest_at[shape] >= self.cycle_version and length > self.longest[shape]:
            return False
        if self.longest_at[shape] != self.version:
            self.longest_at[shape] = self.version
            self.longest[shape] = self._longest_now(shape)
        return bool(length <= self.longest[shape] and self._avoids_reservations(job))

    def book(self, job: int) -> bool:
        """Book a slot, if one is found that begins within the window."""
        shape = self.shape[job]
        if self.unplaceable_at[shape] == self.cycle_version and self.limit[job] >= self.unplaceable[shape]:
            return False
        outcome = self._book(job)
        if outcome == HOPELESS:
            self.unplaceable_at[shape] = self.cycle_version
            self.unplaceable[shape] = self.limit[job]
        self.version += outcome == BOOKED
        return outcome == BOOKED

    def take_planned(self, job: int) -> None:
        """As `take`, after `may_start` has allowed it."""

    def plan_stands_until(self) -> int:
        """When the passing of time alone may change the last cycle's plan."""
        return INT64_MAX

    def _planned_length(self, job: int) -> int:
        length: int = NO_RESERVE_S if self.no_reserve[self.shape[job]] else self.limit[job]
        return length

    def _begin_plan(self) -> bool:
        return False

    def _longest_now(self, shape: int) -> int:
        return INT64_MAX

    def _avoids_reservations(self, job: int) -> bool:
        return True

    def _book(self, job: int) -> int:
        return HOPELESS
