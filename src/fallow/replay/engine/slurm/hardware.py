"""The cluster's interface to the two scheduling loops. `Nodes` and `Pools` implement it."""

from typing import TYPE_CHECKING

import numpy as np

from fallow.replay.engine.common.layout import Layout
from fallow.replay.engine.slurm.inputs import Jobs
from fallow.replay.engine.slurm.ranking import Ranking
from fallow.replay.engine.slurm.shared_gpus import SharedGpus
from fallow.slurm.scheduling import Scheduling

if TYPE_CHECKING:
    INT64_MAX: int
    BOOKED: int
    HOPELESS: int


class Hardware:
    """`running` holds the running jobs by planned end. `version` counts the changes to backfill's plan.

    Each cycle makes a new plan, which only fills up. So a job that cannot start or be booked stays so for that cycle.
    """

    def __init__(self, jobs: Jobs, layout: Layout, settings: Scheduling, shared_gpus: SharedGpus | None) -> None:
        self.layout = layout
        self.shared_gpus = shared_gpus
        self.running = Ranking(len(jobs.arrival))
        self.shape = jobs.shape
        self.limit = jobs.limit
        self.resolution = settings.bf_resolution_s
        self.window = settings.bf_window_s
        self.now = 0
        self.window_end = 0
        self.version = 0
        self.cycle_version = 0
        # For each shape: the longest job that can start now, and the shortest for which the window has no room.
        self.longest, self.longest_at, self.unplaceable, self.unplaceable_at = np.zeros(
            (4, layout.width.shape[0]), np.int64
        )

    def withdraw(self, node: int, amount: int) -> None:
        """Take capacity out of service, or put it back. Jobs that run on it go on."""

    def release(self, job: int) -> None:
        pass

    def begin_pass(self) -> None:
        """Open every partition, for a pass of the main loop."""

    def take(self, job: int) -> bool:
        """Give the job its resources, if they are free and open."""
        return False

    def close(self, partition: int) -> None:
        """Keep the partition's nodes from all jobs for the rest of this pass."""

    def begin_cycle(self, now: int) -> bool:
        """Start an empty plan. False if too little is free for any job."""
        self.now = now
        self.window_end = (now + self.window) // self.resolution * self.resolution
        self.version += 1
        self.cycle_version = self.version
        return self._begin_plan()

    def may_start(self, job: int) -> bool:
        """Whether the job fits now, and would end before the bookings so far need its resources."""
        shape = self.shape[job]
        if self.longest_at[shape] >= self.cycle_version and self.limit[job] > self.longest[shape]:
            return False
        if self.longest_at[shape] != self.version:
            self.longest_at[shape] = self.version
            self.longest[shape] = self._longest_now(shape)
        return bool(self.limit[job] <= self.longest[shape])

    def book(self, job: int) -> bool:
        """Reserve a slot, if one is found that begins within the window."""
        shape = self.shape[job]
        if self.unplaceable_at[shape] == self.cycle_version and self.limit[job] >= self.unplaceable[shape]:
            return False
        outcome = self._book(shape, self.limit[job])
        if outcome == HOPELESS:
            self.unplaceable_at[shape] = self.cycle_version
            self.unplaceable[shape] = self.limit[job]
        self.version += outcome == BOOKED
        return outcome == BOOKED

    def take_planned(self, job: int, planned_end: int) -> None:
        """Give a job its resources, after `may_start` has allowed it."""
        self.version += 1

    def plan_stands_until(self) -> int:
        """When the passing of time alone may change the last cycle's plan."""
        return INT64_MAX

    def _begin_plan(self) -> bool:
        return False

    def _longest_now(self, shape: int) -> int:
        return INT64_MAX

    def _book(self, shape: int, length: int) -> int:
        return HOPELESS
