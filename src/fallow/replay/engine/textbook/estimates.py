"""Run-time estimates: how long the scheduler expects a job to take."""

import numpy as np

from fallow.replay.engine.textbook.jobs import JobArrays


class Estimator:
    """Estimates a job at its time limit. Subclasses override this; the engine keeps estimates within [1, limit]."""

    def __init__(self, jobs: JobArrays) -> None:
        self.jobs = jobs

    def estimate(self, job: int) -> int:
        """The job's expected run time. Called once, as it arrives."""
        limit: int = self.jobs.limit[job]
        return limit

    def correct(self, job: int, estimate: int) -> int:
        """A longer estimate for a running job that has outlived `estimate`."""
        limit: int = self.jobs.limit[job]
        return limit

    def observe(self, job: int) -> int:
        """Called as the job ends, which is when its run time becomes known."""
        return 0


class Exact(Estimator):
    """The true run time, which no real scheduler knows: a ceiling for predictors."""

    def estimate(self, job: int) -> int:
        run: int = self.jobs.run[job]
        return run


class LastTwo(Estimator):
    """The mean of the user's last two finished runs (Tsafrir, Etsion and Feitelson), extended in steps on overrun."""

    def __init__(self, jobs: JobArrays) -> None:
        Estimator.__init__(self, jobs)
        self.recent = np.full((jobs.users, 2), -1, np.int64)
        self.overruns = np.zeros(jobs.count, np.int32)
        # Each overrun puts the estimate this many minutes past the first one.
        minutes = np.array([0, 1, 5, 15, 30, 60, 120, 300, 600, 1200, 3000, 6000], np.int64)
        self.extensions = np.diff(minutes) * 60

    def estimate(self, job: int) -> int:
        user = self.jobs.user[job]
        estimate: int = self.jobs.limit[job]
        if user >= 0 and self.recent[user, 1] >= 0:
            estimate = (self.recent[user, 0] + self.recent[user, 1]) // 2
        return estimate

    def correct(self, job: int, estimate: int) -> int:
        step = min(self.overruns[job], self.extensions.shape[0] - 1)
        self.overruns[job] += 1
        longer: int = estimate + self.extensions[step]
        return longer

    def observe(self, job: int) -> int:
        user = self.jobs.user[job]
        if user >= 0:
            self.recent[user, 1] = self.recent[user, 0]
            self.recent[user, 0] = self.jobs.run[job]
        return 0
