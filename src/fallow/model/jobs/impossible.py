"""Times that no real job can have, as when a clock was reset."""

from collections.abc import Iterator

import polars as pl

from fallow.model.jobs.table import ARRIVAL, BEGAN, STOPPED, UNFINISHED
from fallow.model.units import DAY

_YEAR = 365 * DAY


def impossible_times() -> Iterator[tuple[pl.Expr, str, str]]:
    """Each test of the job table, with the field to blame and what is wrong with it."""
    submit, end = pl.col("submit").dt.epoch("s"), pl.col("end").dt.epoch("s")
    yield pl.coalesce(BEGAN, end) - ARRIVAL > _YEAR, "submit", "gives a wait of over a year"
    yield ~UNFINISHED & (pl.max_horizontal(end, STOPPED) - BEGAN > 2 * _YEAR), "start", "gives a run of over two years"
    for name, moment in (("submit", submit), ("start", BEGAN)):
        # The outermost twentieth of the log, where five years without a job cut it off from the rest.
        first = moment.filter(moment <= moment.quantile(0.05, "higher")).sort()
        last = moment.filter(moment >= moment.quantile(0.95, "lower")).sort()
        after_gap = [times.filter(times.diff() > 5 * _YEAR) for times in (first, last)]
        is_apart = (moment < after_gap[0].max()) | (moment >= after_gap[1].min())
        yield is_apart.fill_null(False) & (moment.count() > 2), name, "is years away from the rest of the log"
