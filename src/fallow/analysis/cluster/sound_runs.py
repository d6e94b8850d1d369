"""Mending or leaving out the records that would make a figure wrong."""

from collections.abc import Callable

import polars as pl

from fallow.model.jobs.history import SHIFTED
from fallow.model.jobs.impossible import impossible_times
from fallow.model.jobs.runs import shifted_twins
from fallow.model.jobs.table import RUNAWAY
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.units import counted


def sound_runs(jobs: pl.DataFrame, tell: Callable[[Notice], None]) -> pl.DataFrame:
    # Readers reject such rows, but a store may have them from an earlier release.
    is_impossible = jobs.select(pl.any_horizontal(test for test, *_ in impossible_times()).fill_null(False)).to_series()
    if is_impossible.any():
        ids = jobs["job_id"].filter(is_impossible)
        examples = tuple(f"job {job_id}" for job_id in ids.head(MAX_EXAMPLES))
        tell(Notice("warning", f"Left out {counted(len(ids), 'run')} with an impossible time.", examples))
        jobs = jobs.filter(~is_impossible)
    if len(twins := shifted_twins(jobs)):
        tell(Notice("warning", f"{SHIFTED.format(runs=counted(len(twins), 'run'))} Each counts once."))
        jobs = jobs.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(twins.implode()))
    if revoked := int(jobs["state"].eq("REVOKED").sum()):
        tell(Notice("note", f"Left out {counted(revoked, 'job')} that ran on another cluster of the federation."))
        jobs = jobs.filter(pl.col("state").ne_missing("REVOKED"))
    if not (count := jobs.select(RUNAWAY.sum()).item()):
        return jobs
    text = f"{counted(count, 'job')} still ran more than a day past the time limit, and counted only up to it."
    tell(Notice("warning", f"{text} `sacctmgr show runawayjobs` mends such records."))
    at_limit = pl.col("start") + pl.duration(seconds="time_limit_s", time_unit="ms")
    return jobs.with_columns(
        run_s=pl.when(RUNAWAY).then("time_limit_s").otherwise("run_s"),
        end=pl.when(RUNAWAY).then(at_limit).otherwise("end"),
    )
