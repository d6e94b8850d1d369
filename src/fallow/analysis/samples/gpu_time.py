"""Dividing measured GPU time into idle, busy with few SMs working, and working."""

from collections.abc import Sequence

import polars as pl

from fallow.model.jobs.coverage import Span
from fallow.model.samples.usage import total
from fallow.model.units import HOUR

# `busy` is time that was not idle, where nothing says how many SMs worked.
MEASURED_PARTS = ("idle", "few_sms", "working", "busy")
c = pl.col


def hours_by_part(usage: pl.DataFrame, covers: Sequence[Span] | None = None) -> pl.DataFrame:
    """For each `run`: `measured_gpu_hours`, and `PART_gpu_hours`, which add up to it.

    Idle is the time in which no kernel ran, so it means the same at any rate of sampling. A row that crosses an edge
    of `covers` counts in proportion.
    """
    hours = c("gpu_s") * c("measured_s") / c("held_s") / HOUR
    if covers is not None:
        start, end = c("start").dt.epoch("ms") / 1000, c("end").dt.epoch("ms") / 1000
        hours *= pl.sum_horizontal(0, *(end.clip(*span) - start.clip(*span) for span in covers)) / (end - start)
    active = c("sm_active_pct").cast(pl.Float64)
    # If busy time was not measured, all the time that was not idle counts as busy.
    busy = pl.coalesce(c("busy_pct").cast(pl.Float64), 100 * (1 - c("idle_s") / c("measured_s")))
    busy = pl.max_horizontal(busy, active).clip(0, 100)
    few_share = c("few_sms_s").fill_null(0) / c("measured_s")
    few = pl.when(active.is_not_null()).then(pl.min_horizontal(few_share, busy / 100))
    shares = {
        "measured": pl.lit(1),
        "idle": 1 - busy / 100,
        "few_sms": few,
        "working": busy / 100 - few,
        "busy": pl.when(active.is_null()).then(busy / 100),
    }
    rows = usage.drop_nulls("gpu_uuid").filter(c("measured_s") > 0, c("held_s") > 0)
    rows = rows.select("run", **{f"{part}_gpu_hours": hours * share for part, share in shares.items()})
    return rows.group_by("run").agg(total(c(f"{part}_gpu_hours")) for part in shares)
