"""The MPI summaries that jobs left in a store, matched to the jobs' runs."""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import UTC
from pathlib import Path

import msgspec
import polars as pl

from fallow.analysis.mpi.checks import JobBounds, credible
from fallow.model.jobs.table import TIME
from fallow.model.notices import Notice
from fallow.store.mpi import read_summaries, summarised_jobs

_RAW_ID = pl.coalesce("job_id_raw", "job_id")
_SCHEMA: dict[str, pl.DataType | type[pl.DataType]] = {
    **dict.fromkeys(("job_id", "user"), pl.String),
    "start": pl.Datetime("ms", "UTC"),
    **dict.fromkeys(("ranks", "nodes"), pl.Int64),
    **dict.fromkeys(("run_s", "core_hours"), pl.Float64),
    "complete": pl.Boolean,
    **dict.fromkeys(("wait_pct", "transfer_pct", "reclaimable_pct"), pl.Float64),
    **dict.fromkeys(("imbalance", "worst_site"), pl.String),
    "guest_core_hours": pl.Float64,
}
c = pl.col


@dataclass(frozen=True)
class MpiWaits:
    """MPI waiting over some jobs. `launches` is sorted with the most waiting first."""

    jobs: int
    core_hours: float
    wait_pct: float
    reclaimable_core_hours: float
    guest_core_hours: float
    launches: pl.DataFrame

    def anonymous(self, users: dict[str, str]) -> "MpiWaits":
        """A copy with users aliased, and without job ids and call sites, which could identify a program's owner."""
        hidden = dict.fromkeys(("job_id", "worst_site"), pl.lit(None, pl.String))
        launches = self.launches.with_columns(c("user").replace_strict(users, default=None), **hidden)
        return replace(self, launches=launches)


def measure_mpi_waits(stores: tuple[Path, ...], runs: pl.DataFrame) -> tuple[MpiWaits | None, list[Notice]]:
    if not (known := summarised_jobs(stores)):
        return None, []
    by_id = _runs_by_id(runs, known)
    counting, notices = credible(*read_summaries(stores, set(by_id)), by_id, time.time())
    rows = [
        msgspec.structs.asdict(summary)
        | {"job_id": run.job_id, "user": run.user, "start": summary.start.astimezone(UTC)}
        for run, summary in counting
    ]
    launches = pl.DataFrame([{name: row[name] for name in _SCHEMA} for row in rows], _SCHEMA)
    launches = launches.sort(c("core_hours") * c("wait_pct"), "start", descending=True)
    if not (core_hours := float(launches["core_hours"].sum())):
        return None, notices
    waited, reclaimable = launches.select((c("wait_pct", "reclaimable_pct") * c("core_hours") / 100).sum()).row(0)
    jobs, guests = launches["job_id"].n_unique(), float(launches["guest_core_hours"].sum())
    return MpiWaits(jobs, core_hours, 100 * waited / core_hours, reclaimable, guests, launches), notices


def _runs_by_id(runs: pl.DataFrame, raw_ids: set[str]) -> dict[str, list[JobBounds]]:
    """Each run's bounds, by raw id. `runs` are job table rows, or `usage` rows if only a monitor saw the job."""
    if "cpus" not in runs.columns:
        # A monitor may have seen only some of the job's nodes and time, so its rows set no limit on size or end.
        runs = runs.with_columns(pl.lit(None, pl.Int64).alias(name) for name in ("cpus", "nodes", "end"))
    seconds = c("start", "end").cast(TIME).dt.epoch("s")
    runs = runs.select("job_id", "user", seconds, "cpus", "nodes", raw=_RAW_ID).drop_nulls("start")
    # A launch may span all parts of a heterogeneous job, so one part alone says nothing of its size.
    is_part = c("job_id").str.contains("+", literal=True)
    whole = c("job_id").str.extract(r"^([0-9]+)\+"), "user", "start"
    sizes = (
        pl.when(is_part).then(pl.when(pl.len() > 1).then(c(name).sum()).over(whole)).otherwise(name).alias(name)
        for name in ("cpus", "nodes")
    )
    runs = runs.filter(is_part | c("raw").is_in(list(raw_ids))).with_columns(sizes)
    by_id = defaultdict[str, list[JobBounds]](list)
    for *facts, raw in runs.iter_rows():
        by_id[raw].append(JobBounds(*facts))
    return by_id
