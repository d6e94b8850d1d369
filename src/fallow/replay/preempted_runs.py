"""Joining the runs of a preempted job into one job again, so that a replay makes its own preemptions."""

import numpy as np
import polars as pl

from fallow.model.jobs.table import BEGAN, PREEMPTED, STOPPED

c = pl.col
RECORD = pl.Schema(
    {"job": pl.UInt32(), "eligible_s": pl.Int64(), "wait_s": pl.Int64(), "run_s": pl.Int64(), "preempted": pl.Boolean()}
)


def as_whole_jobs(runs: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """One row for each job, which is its first run with all of its work, and the RECORD of the preempted jobs' runs.

    If a job's last run was preempted too, the log has its runs only up to `seen_until_s`.
    """
    own = runs.filter(PREEMPTED | c("is_rerun")).sort("job_id", "user", BEGAN)
    follows = pl.all_horizontal("is_rerun", PREEMPTED.shift(), c("job_id") == c("job_id").shift()).fill_null(False)
    own = own.with_columns(first=pl.when(~follows).then("job").forward_fill()).filter(PREEMPTED.any().over("first"))
    jobs = own.group_by("first", maintain_order=True).agg(
        work_s=pl.max("run_s"), limit=pl.first("limit_s"), is_known=~PREEMPTED.last(), finished=STOPPED.last()
    )
    work = jobs["work_s"].zip_with(jobs["is_known"], _likely_work(jobs["work_s"], jobs["limit"], runs))
    jobs = jobs.select("finished", "is_known", job="first", work_s=work.clip(upper_bound=jobs["limit"]))
    later = own.filter(c("job") != c("first"))["job"]
    whole = runs.filter(~c("job").is_in(later.implode())).join(jobs, on="job", how="left", maintain_order="left")
    whole = whole.with_columns(
        run_s=pl.coalesce("work_s", "run_s"),
        finished_s=pl.coalesce("finished", "finished_s"),
        seen_until_s=pl.when(~c("is_known")).then(pl.max("finished_s")),
    )
    record = own.select(
        job="first", eligible_s="arrival_s", wait_s="recorded_wait_s", run_s="run_s", preempted=PREEMPTED
    )
    return whole.drop("work_s", "finished", "is_known"), record.cast(RECORD)


def _likely_work(ran_s: pl.Series, limit_s: pl.Series, runs: pl.DataFrame) -> pl.Series:
    """For jobs that never finished: the median share of the limit, among finished jobs that used at least as much."""
    finished = runs.filter(~PREEMPTED, c("end").is_not_null())
    shares = np.append((finished["run_s"] / finished["limit_s"].clip(lower_bound=1)).sort().to_numpy(), 1.0)
    least = np.searchsorted(shares, (ran_s / limit_s.clip(lower_bound=1)).clip(upper_bound=1).to_numpy())
    return (limit_s * pl.Series(shares[(least + len(shares) - 1) // 2])).round().cast(pl.Int64).clip(lower_bound=ran_s)
