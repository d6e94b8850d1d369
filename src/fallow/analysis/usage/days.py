"""Usage summed for each day in UTC, from which any period of whole days follows without reading a job."""

from collections.abc import Iterable

import polars as pl

from fallow.analysis.usage.periods import Periods
from fallow.analysis.usage.runs import amounts_within, sampled_amounts
from fallow.analysis.usage.totals import ENTERED, KEYS, LEFT, SUMS, counted_within, figures_by_name
from fallow.model.cluster import Cluster
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.runs import with_reruns
from fallow.model.units import DAY
from fallow.slurm.site import Site

c = pl.col
_DATE = pl.from_epoch("day")
_MOST_DAYS_SHOWN = 100


def sum_days(
    jobs: pl.DataFrame,
    summaries: Iterable[tuple[int, pl.DataFrame]],
    others: pl.DataFrame | None,
    span: Span,
    cluster: Cluster | None,
    site: Site,
) -> pl.DataFrame:
    """The SUMS by KEYS for each `day` of the span, given as its first second. `summaries` has each day's rows.

    `jobs` counts arrivals, and `carried` those that were there as the day began.
    """
    sampled = [sampled_amounts(jobs, [], None, span).with_columns(day=pl.lit(0, pl.Int64))]
    for day, rows in summaries:
        sampled.append(sampled_amounts(jobs, [rows], others, (day, day + DAY)).with_columns(day=pl.lit(day, pl.Int64)))
    first, last = ENTERED.clip(lower_bound=span[0]) // DAY * DAY, LEFT.clip(upper_bound=span[1] - 1)
    runs = with_reruns(jobs).with_row_index("record").filter(ENTERED.lt(span[1]), LEFT.ge(span[0]))
    runs = runs.with_columns(day=pl.int_ranges(first, last + 1, DAY)).explode("day")
    runs = runs.join(pl.concat(sampled), on=["record", "day"], how="left")
    edges = c("day"), c("day") + DAY
    runs = counted_within(amounts_within(runs, edges, cluster, site), edges, cluster)
    return runs.group_by(*KEYS, "day").agg(*SUMS, pl.sum("carried"))


def rows_of_periods(days: pl.DataFrame, periods: Periods) -> pl.DataFrame:
    """The rows of `Totals`, for periods that begin at midnight."""
    starts = [periods.current[0], (periods.previous or periods.current)[0]]
    rows = days.lazy().filter(c("day").is_between(min(starts), periods.current[1], closed="left"))
    rows = rows.with_columns(c("jobs") + c("carried") * c("day").is_in(starts))
    by_month = rows.group_by(*KEYS, month=_DATE.dt.month_start(), is_current=c("day") >= starts[0]).agg(SUMS)
    return by_month.with_columns(c(KEYS).cast(pl.String), c("month").dt.strftime("%Y-%m")).collect()


def over_time(days: pl.LazyFrame, span: Span) -> pl.DataFrame:
    """The figures of `fallow usage` for each day of the span, or each month if it is long. `jobs` are arrivals."""
    form = "%Y-%m-%d" if span[1] - span[0] <= _MOST_DAYS_SHOWN * DAY else "%Y-%m"
    sums = days.filter(c("day").is_between(*span, closed="left")).group_by("day").agg(SUMS)
    return figures_by_name(sums.with_columns(name=_DATE.dt.strftime(form)).collect()).sort("name")
