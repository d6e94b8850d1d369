"""For how long running jobs' GPUs have all been seen to do nothing."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import polars as pl

# A minute may lack a few ticks, as when the counters are stale. Those never count as idle, and more ends a spell.
_HOLE_S = 3
_GPU = ("node", "gpu_uuid")
c = pl.col


@dataclass(frozen=True)
class Spell:
    """Every GPU of the job was idle in every sample from `since` to `until`. `rows` are its timeline."""

    job: dict[str, Any]
    since: datetime
    until: datetime
    last_active: datetime | None
    rows: pl.DataFrame

    def idle_s(self, after: datetime | None = None) -> float:
        """As measured, on the GPU that was measured least."""
        seconds = c("idle_s").filter(c("start") >= (after or self.since)).sum()
        return float(self.rows.group_by(_GPU).agg(seconds).select(pl.min("idle_s")).item())


def idle_spell(job: dict[str, Any], timeline: pl.DataFrame, now: datetime, stale_s: float) -> Spell | None:
    """`timeline` has the job's rows. None unless all its GPUs are known to have been idle until a moment ago."""
    rows = timeline.drop_nulls("gpu_uuid").filter(c("end") > job["start"], c("start") <= now).sort(*_GPU, "start")
    gpus = (job["gpus"] or 0) + (job["mig_slices"] or 0) + (job["nodes"] or 1) * bool(job["shards"])
    # A job that was suspended could not have worked, and nothing says when that was.
    if not 0 < gpus <= rows.select(_GPU).n_unique() or job["suspended_s"]:
        return None
    hole = pl.duration(seconds=_HOLE_S)
    is_broken = c("first_active").is_not_null() | (c("held_s") - c("idle_s").fill_null(0) > _HOLE_S)
    follows_hole = (c("start") - c("end").shift() > hole).fill_null(True)
    edges = rows.group_by(_GPU).agg(
        since=pl.max_horizontal(c("end").filter(is_broken).max(), c("start").filter(follows_hole).max()),
        until=pl.max("end"),
        last_active=pl.max("last_active"),
    )
    since, until, last_active = (
        edges.select(pl.max("since", "last_active"), pl.min("until")).select(edges.columns[2:]).row(0)
    )
    if since >= until or until < now - timedelta(seconds=stale_s):
        return None
    rows = rows.with_columns(c("idle_s").fill_null(0) * ((c("start") >= since) & (c("start") < until)))
    return Spell(job, max(since, job["start"] - timedelta(minutes=1)), until, last_active, rows)
