"""Quantities that change in steps over time, such as the GPUs in use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.jobs.coverage import Span
from fallow.model.jobs.table import TIME
from fallow.model.units import DAY, HOUR

Floats = NDArray[np.float64]
_ROUND_S = (1, 5, 15, 60, 300, 900, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 7 * DAY, 30 * DAY)


@dataclass(frozen=True)
class Steps:
    """A step function: `levels[i]` holds from `times[i]` to the next time. The level is 0 before the first."""

    times: Floats
    levels: Floats

    @staticmethod
    def of(frame: pl.DataFrame, begin: pl.Expr, end: pl.Expr, amount: pl.Expr) -> "Steps":
        """The sum of each row's `amount` over [begin, end). Rows that lack any of the three do not count."""
        spans = frame.with_columns(begin_s=begin, end_s=end, amount=amount).select("begin_s", "end_s", "amount")
        spans = spans.cast(pl.Float64).filter(pl.col("end_s") > pl.col("begin_s"), pl.col("amount") > 0)
        times = np.concatenate([spans["begin_s"].to_numpy(), spans["end_s"].to_numpy()])
        changes, order = spans["amount"].to_numpy(), times.argsort(kind="stable")
        times, levels = times[order], np.concatenate([changes, -changes])[order].cumsum()
        is_last = np.append(times[1:] != times[:-1], True)[: len(times)]
        # Rounding removes the residue that fractional amounts leave in a running sum.
        return Steps(times[is_last], levels[is_last].round(6))

    def at(self, moments: Floats) -> Floats:
        return np.append(0.0, self.levels)[np.searchsorted(self.times, moments, side="right")]

    def during(self, other: "Steps") -> "Steps":
        """Only the steps that hold while `other` is above 0. At other times its level means nothing."""
        edges = self.times.searchsorted(other.times, side="right")
        is_on = other.levels[:-1] > 0
        first, counts = (edges[:-1][is_on] - 1).clip(0), np.diff(edges)[is_on] + 1
        kept = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        kept = kept[(np.diff(kept, prepend=-1) > 0) & (kept < len(self.times))]
        return Steps(self.times[kept], self.levels[kept])

    def means(self, edges: Floats) -> Floats:
        """The mean level between each pair of consecutive edges."""
        if not len(self.times):
            return np.zeros(len(edges) - 1)
        area = np.append(0.0, np.cumsum(self.levels[:-1] * np.diff(self.times)))
        return np.asarray(np.diff(np.interp(edges, self.times, area)) / np.diff(edges))


@dataclass(frozen=True)
class Stretches:
    """Spans of time, cut wherever one of several step functions changes. `lengths` are 0 between the spans."""

    times: Floats
    lengths: Floats

    @staticmethod
    def of(spans: Sequence[Span], *series: Steps) -> "Stretches":
        edges = np.array(spans, np.float64).ravel()
        times = _merged([edges, *(steps.times for steps in series)], edges[0], edges[-1])
        inside = np.searchsorted(edges, times[:-1], side="right") % 2
        return Stretches(times, np.diff(times) * inside)

    def levels(self, steps: Steps) -> Floats:
        starts = self.times[:-1]
        if 4 * len(steps.times) > len(starts):
            return steps.at(starts)
        # Looking up the few steps is much faster than looking up every stretch.
        return np.append(0.0, steps.levels).repeat(
            np.diff(starts.searchsorted(steps.times), prepend=0, append=len(starts))
        )

    def hours(self, levels: Floats) -> float:
        return float(levels @ self.lengths) / HOUR

    def mean(self, levels: Floats) -> float:
        return float(levels @ self.lengths / self.lengths.sum())

    def means(self, levels: Floats, edges: Floats) -> Floats:
        return Steps(self.times, np.append(levels * (self.lengths > 0), 0)).means(edges)


def _merged(series: list[Floats], first: float, last: float) -> Floats:
    """The distinct times, clipped and sorted. On sorted inputs, a stable sort is many times faster than np.unique."""
    times = np.concatenate(series)
    times.clip(first, last, out=times).sort(kind="stable")
    return times.compress(np.append(True, times[1:] != times[:-1]))


def buckets(begin: int, end: int, *, most: int) -> tuple[int, Floats]:
    """A round length that divides [begin, end) into about `most` parts or fewer, and the parts' edges."""
    length = next((step for step in _ROUND_S if end - begin <= step * most), 365 * DAY)
    inner = np.arange(-(-begin // length) * length, end, length)
    return length, np.unique(np.append(inner, [begin, end])).astype(float)


def timeline(edges: Floats, **means: Floats | None) -> pl.DataFrame:
    frame = pl.DataFrame({"time": pl.Series(edges[:-1].astype(np.int64) * 1000).cast(TIME)})
    return frame.with_columns(pl.lit(values, pl.Float64).alias(name) for name, values in means.items())
