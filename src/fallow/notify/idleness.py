"""How long all the GPUs of a running job have been measured as idle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from fallow.analysis.samples.job_usage import with_runs
from fallow.model.samples.devices import HOLE_S
from fallow.model.samples.usage import OWN_ID
from fallow.notify.mail_log import RunKey
from fallow.slurm.ids import ONE_JOB
from fallow.store.measurements import read_daily

_GPU = ("node", "gpu_uuid")
c = pl.col


@dataclass(frozen=True)
class Spell:
    """An idle spell: all the job's GPUs were idle in every sample from `since` to `until`. `rows` is its timeline."""

    job: dict[str, Any]
    since: datetime
    until: datetime
    last_active: datetime | None
    rows: pl.DataFrame

    @property
    def run(self) -> RunKey:
        return RunKey(self.job["job_id"], self.job["start"])

    @cached_property
    def gpus(self) -> dict[str, set[str]]:
        """The UUIDs of the job's GPUs, by node."""
        return {node: set(uuids) for node, uuids in self.rows.group_by("node").agg(c("gpu_uuid").unique()).iter_rows()}

    def idle_s(self, after: datetime | None = None) -> float:
        """The measured idle seconds of the spell, or those `after` a time, on the GPU that has the fewest."""
        seconds = c("idle_s").filter(c("start") >= (after or self.since)).sum()
        return float(self.rows.group_by(_GPU).agg(seconds).select(pl.min("idle_s")).item())


class Watchlist:
    """The jobs that some stores have recent samples of."""

    def __init__(self, stores: Sequence[Path], now: datetime, stale_s: float) -> None:
        self._stores, self._now, self._stale_s = stores, now, stale_s
        self.recent = self._timeline(now - timedelta(seconds=stale_s), None, c("holder") == "job")

    def quiet_ids(self) -> list[str]:
        latest = self.recent.group_by(id=OWN_ID).agg(c("first_active").sort_by("end").last())
        return sorted(latest.filter(c("first_active").is_null(), c("id").str.contains(ONE_JOB))["id"])

    def spells(self, jobs: pl.DataFrame, wanted: pl.Expr) -> Iterator[Spell]:
        """Yields the idle spells of the `wanted` jobs. The other jobs are needed to attribute samples correctly."""
        recent = with_runs(self.recent, jobs)
        records = jobs.with_row_index("record")
        for job in records.filter(wanted, c("record").is_in(recent["record"].drop_nulls().implode())).to_dicts():
            ids = [name for name in (job["job_id_raw"], job["job_id"]) if name]
            namesakes = records.filter(c("job_id_raw").is_in(ids) | c("job_id").is_in(ids))
            nodes = set(recent.filter(record=job["record"])["node"])
            timeline = with_runs(self._timeline(job["start"], nodes, OWN_ID.is_in(ids)), namesakes)
            own = timeline.filter(record=namesakes["record"].index_of(job["record"]))
            yield from filter(None, [_idle_spell(job, own, self._now, self._stale_s)])

    def _timeline(self, since: datetime, nodes: set[str] | None, wanted: pl.Expr) -> pl.DataFrame:
        span = round(since.timestamp() * 1000), round(self._now.timestamp() * 1000)
        return read_daily(self._stores, "timeline", span, nodes, wanted & (c("end") >= since)).drop_nulls("gpu_uuid")


def _idle_spell(job: dict[str, Any], timeline: pl.DataFrame, now: datetime, stale_s: float) -> Spell | None:
    """The job's idle spell, from its `timeline` rows. None unless all its GPUs were idle until a moment ago."""
    rows = timeline.filter(c("end") > job["start"], c("start") <= now).sort(*_GPU, "start")
    gpus = (job["gpus"] or 0) + (job["mig_slices"] or 0) + (job["nodes"] or 1) * bool(job["shards"])
    # A job that was suspended could not have worked, and nothing says when that was.
    if not 0 < gpus <= rows.select(_GPU).n_unique() or job["suspended_s"]:
        return None
    hole = pl.duration(seconds=HOLE_S)
    is_broken = c("first_active").is_not_null() | (c("held_s") - c("idle_s").fill_null(0) > HOLE_S)
    follows_hole = (c("start") - c("end").shift() > hole).fill_null(True)
    edges = rows.group_by(_GPU).agg(
        since=pl.max_horizontal(c("end").filter(is_broken).max(), c("start").filter(follows_hole).max()),
        until=pl.max("end"),
        last_active=pl.max("last_active"),
    )
    since, until, last_active = edges.select(pl.max("since"), pl.min("until"), pl.max("last_active")).row(0)
    if since >= until or until < now - timedelta(seconds=stale_s):
        return None
    rows = rows.with_columns(c("idle_s").fill_null(0) * ((c("start") >= since) & (c("start") < until)))
    return Spell(job, max(since, job["start"] - timedelta(minutes=1)), until, last_active, rows)
