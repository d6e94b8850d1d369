"""The result of a replay."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from fallow.model.jobs.waits import WaitStats, wait_stats
from fallow.model.notices import Notice
from fallow.model.units import HOUR
from fallow.replay.sharing.effects import Effects

# A callback that gets the share of the replay that is done. It may raise to stop the replay.
Progress = Callable[[float], None]


@dataclass(frozen=True)
class Preemptions:
    """The counted jobs' runs that were preempted, and the hours of the main resource that those had held."""

    runs: int
    lost_hours: float
    recorded_runs: int
    recorded_lost_hours: float


@dataclass(frozen=True)
class Replay:
    """`jobs` has a row for each run of the workload's jobs, with the replayed `eligible_s`, `start_s` and `wait_s`.

    A run that `is_repeat` follows one that was `preempted`. As in the record, each run has a wait of its own.
    `work_s` is how long the whole job takes. Only a job's run that `is_first` adds to a count of jobs.
    `engine_s` covers building the engine's state and running it. `effects` are those of sharing GPUs.
    `preempted` is the workload's table of that name.
    """

    jobs: pl.DataFrame
    engine_s: float
    notices: tuple[Notice, ...] = ()
    effects: Effects | None = None
    preempted: pl.DataFrame | None = None

    def stats(self) -> WaitStats:
        return run_stats(self.jobs.select("wait_s", "run_s", "user", "is_first", "counted").filter("counted"))

    def preemptions(self) -> Preemptions | None:
        """None unless the replay makes its own."""
        if self.preempted is None:
            return None
        figures = pl.len(), (pl.col("size") * pl.col("run_s")).sum() / HOUR
        both = self.jobs.select("counted", "preempted", "size", "run_s"), self.recorded("counted", "size")
        return Preemptions(
            *(found for runs in both for found in runs.filter("counted", "preempted").select(figures).row(0))
        )

    def recorded(self, *columns: str | pl.Expr) -> pl.DataFrame:
        """The same jobs' runs as the log has them, with the `columns` of each job. Some waits may be null."""
        own = {"run_s": "work_s", "eligible_s": "arrival_s", "wait_s": "recorded_wait_s"}
        jobs = self.jobs.select(*columns, "job", "is_repeat", "is_first", **own, preempted=False).filter(
            ~pl.col("is_repeat")
        )
        if self.preempted is None:
            return jobs
        known = jobs.drop("run_s", "preempted", "eligible_s", "wait_s").join(
            self.preempted, on="job", maintain_order="right"
        )
        is_first = pl.col("job").is_first_distinct()
        known = known.with_columns(pl.col("is_first") & is_first, is_repeat=~is_first)
        return pl.concat([jobs.join(self.preempted, on="job", how="anti"), known], how="diagonal")


def run_stats(runs: pl.DataFrame) -> WaitStats:
    """The waits of the runs, with the number of jobs among them."""
    return replace(wait_stats(runs), jobs=int(runs["is_first"].sum()))
