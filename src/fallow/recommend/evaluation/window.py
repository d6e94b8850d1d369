"""Which part of a very long log a search replays."""

from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from fallow.model.jobs.coverage import clipped
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import ARRIVAL, in_period
from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.model.units import DAY

MOST_JOBS, FEWEST_DAYS = 1_000_000, 60


def latest_part(scope: Scope, where: Filter) -> tuple[Scope, list[Notice]]:
    """Cut a very long log to its latest jobs, since each replay copies them. A period given by --since stays whole."""
    arrivals = scope.jobs.select(ARRIVAL).to_series().drop_nulls()
    if where.since or not scope.period or len(arrivals) <= MOST_JOBS:
        return scope, []
    first = min(arrivals.sort()[-MOST_JOBS], scope.period[1] - FEWEST_DAYS * DAY) // DAY * DAY
    since = datetime.fromtimestamp(first, UTC)
    jobs = scope.jobs.filter(in_period(Filter(since))).with_columns(pl.col("counted") & (first <= ARRIVAL))
    if first <= scope.period[0] or not jobs["counted"].any():
        return scope, []
    text = f"The log is long, so replays cover its {jobs.height:,} jobs from {since:%Y-%m-%d} on."
    part = replace(scope, jobs=jobs, covers=clipped(scope.covers, first, None), opening_is_known=True)
    return part, [Notice("note", f"{text} To replay another period, however long, give --since.")]
