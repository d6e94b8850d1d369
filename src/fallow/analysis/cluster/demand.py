"""How the work that arrives changes over time: its trend, and its variation from month to month."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.jobs.coverage import Span
from fallow.model.jobs.table import ARRIVAL
from fallow.model.steps import Floats
from fallow.model.units import DAY, HOUR, MONTH, WEEK, YEAR

_FEWEST_MONTHS, _FEWEST_WEEKS, _FEWEST_DAYS = 4, 3, 5
# Busy spells outlast a week. Months vary 0.9 times as much as their weeks suggest on Pegasus, and 2.5 times on AAIC.
_SPELLS = 1.5
FEWEST_TREND_WEEKS = 8


@dataclass(frozen=True)
class Trend:
    """The change in arriving work, in percent of its mean a year, with a range of two standard errors."""

    growth_pct: float
    growth_range_pct: tuple[float, float]


def arrived_hours(jobs: pl.DataFrame, covers: Sequence[Span], span_s: int) -> tuple[Floats, Floats]:
    """The start of each whole span that the log covers, and the hours of `size` that arrived in it."""
    starts = np.array([start for begin, end in covers for start in range(begin, end - span_s + 1, span_s)], np.float64)
    work = jobs.select(ARRIVAL, hours=pl.col("size") * pl.col("run_s") / HOUR).drop_nulls().sort(pl.first())
    arrival, done = work.to_series().to_numpy(), np.append(0, work["hours"].cum_sum())
    return starts, done[np.searchsorted(arrival, starts + span_s)] - done[np.searchsorted(arrival, starts)]


def monthly_variation_pct(jobs: pl.DataFrame, covers: Sequence[Span]) -> float | None:
    """The standard deviation of a month's work over its mean. A short log's is estimated from its weeks or days."""
    for span_s, fewest in ((MONTH, _FEWEST_MONTHS), (WEEK, _FEWEST_WEEKS), (DAY, _FEWEST_DAYS)):
        _, hours = arrived_hours(jobs, covers, span_s)
        if len(hours) >= fewest and hours.any():
            to_months = 1 if span_s == MONTH else _SPELLS * (span_s / MONTH) ** 0.5
            return float(100 * to_months * hours.std(ddof=1) / hours.mean())
    return None


def measure_trend(jobs: pl.DataFrame, covers: Sequence[Span]) -> Trend | None:
    """A straight line through the weeks' work. None for a log that is too short."""
    starts, hours = arrived_hours(jobs, covers, WEEK)
    if len(hours) < FEWEST_TREND_WEEKS or not hours.any():
        return None
    years, pct = (starts - starts.mean()) / YEAR, 100 * (hours / hours.mean() - 1)
    slope = float(years @ pct / (years @ years))
    error = _SPELLS * float(np.sqrt(((pct - slope * years) ** 2).sum() / (len(pct) - 2) / (years @ years)))
    return Trend(slope, (slope - 2 * error, slope + 2 * error))
