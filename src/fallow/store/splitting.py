"""Splitting the stored summaries, which cover whole days, at the edges of a period."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from fallow.model.samples import usage
from fallow.model.samples.usage import merged
from fallow.model.units import DAY_MS
from fallow.store.measurements import read_daily


def split_summaries(stores: Sequence[Path], summaries: pl.DataFrame, edges_s: Sequence[int]) -> pl.DataFrame:
    """Where a job crosses an edge, sums that node's day again from its timeline, separately on each side."""
    start, end = pl.col("start").dt.epoch("ms"), pl.col("end").dt.epoch("ms")
    crosses = pl.any_horizontal(False, *((start < 1000 * edge) & (end > 1000 * edge) for edge in edges_s))
    summaries = summaries.with_columns(day=start // DAY_MS)
    days = summaries.filter(crosses, holder="job").select("node", "day").unique()
    side = pl.sum_horizontal(0, *((start >= 1000 * edge).cast(pl.Int32) + (end > 1000 * edge) for edge in edges_s))
    again = [
        merged(read_daily(stores, "timeline", (day * DAY_MS,) * 2, [node]), [*usage.SAME_HOLDING, side])
        for node, day in days.sort("node", "day").iter_rows()
    ]
    return pl.concat([summaries.join(days, on=["node", "day"], how="anti").drop("day"), *again])
