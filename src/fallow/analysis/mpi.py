"""The MPI summaries that jobs left in a store, matched to the jobs' runs."""

from dataclasses import dataclass
from datetime import UTC, timedelta
from pathlib import Path

import msgspec
import polars as pl

from fallow.model.notices import Notice
from fallow.store.mpi import read_summaries, summarised_jobs

# The clocks of a node and of Slurm's controller may differ.
_SLACK = timedelta(minutes=2)
_SCHEMA: dict[str, pl.DataType | type[pl.DataType]] = {
    "job_id": pl.String,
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
    """`launches` has those with the most waiting first."""

    jobs: int
    core_hours: float
    wait_pct: float
    reclaimable_core_hours: float
    guest_core_hours: float
    launches: pl.DataFrame


def measure_mpi_waits(
    stores: tuple[Path, ...], runs: pl.DataFrame, *, anonymous: bool = False
) -> tuple[MpiWaits | None, list[Notice]]:
    """Job ids come round again, so a summary belongs to the run in whose time its launch started."""
    if not (known := summarised_jobs(stores)):
        return None, []
    runs = runs.select("job_id", "user", raw=pl.coalesce("job_id_raw", "job_id"), began="start", ended="end")
    runs = runs.filter(c("raw").is_in(list(known)))
    summaries, notices = read_summaries(stores, set(runs["raw"]))
    rows = [msgspec.structs.asdict(summary) | {"start": summary.start.astimezone(UTC)} for summary in summaries]
    found = pl.DataFrame([{name: row[name] for name in _SCHEMA} for row in rows], _SCHEMA).rename({"job_id": "raw"})
    outside = pl.max_horizontal(c("began") - c("start"), c("start") - c("ended"))
    launches = (
        runs.join(found.with_row_index("nth"), on="raw")
        .filter(c("began").is_not_null(), outside <= _SLACK)
        .sort(outside)
        .unique("nth", keep="first")
        .drop("raw", "began", "ended", "nth")
        .sort(c("core_hours") * c("wait_pct"), "start", descending=True)
    )
    if not (core_hours := float(launches["core_hours"].sum())):
        return None, notices
    waited, reclaimable = launches.select((c("wait_pct", "reclaimable_pct") * c("core_hours") / 100).sum()).row(0)
    jobs, guests = launches["job_id"].n_unique(), float(launches["guest_core_hours"].sum())
    # A job's id or a file's name can say whose program it is.
    launches = launches.with_columns(pl.when(not anonymous).then(c("job_id", "worst_site")))
    return MpiWaits(jobs, core_hours, 100 * waited / core_hours, reclaimable, guests, launches), notices
