"""The stretches of time in which a log holds every job. Use is measured only inside them."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.jobs.table import ARRIVAL, BEGAN, RAN, RUNAWAY, STOPPED, UNFINISHED
from fallow.model.units import DAY, HOUR, MINUTE

# Start and end, in Unix seconds.
Span = tuple[int, int]
# With fewer jobs than this, a log's first and last jobs do not show which period it covers.
_ENOUGH_JOBS = 50
# A silence is a hole if it takes this much of the working week, and the log's rate would have brought this many
# submissions. Those of one hour count as one, because jobs come in bursts.
_LEAST_HOLE_S, _MISSED_SUBMISSIONS = 36 * HOUR, 24
_FEWEST_IN_A_PIECE = 10
# Gaps this short between known spans are closed: a daily `--since 1d` does not start at the same second each day.
_KNOWN_SLIVER_S = 10 * MINUTE
# A job that has not started may have an eligible time in the future.
_ARRIVED = pl.when(RAN).then(pl.coalesce(ARRIVAL, BEGAN)).otherwise(pl.col("submit").dt.epoch("s"))
_ENDED = pl.when(~UNFINISHED).then(STOPPED)


def estimate_coverage(jobs: pl.DataFrame) -> tuple[Span, ...]:
    """Estimates the spans that a log covers, for a log that does not state its period.

    Such a log has the jobs that were alive in some period. Before its first end only the long-lived ones show, and
    after its last arrival the cluster seems to drain, so counting those edges would understate use.
    """
    times = jobs.select(arrived=_ARRIVED, ended=_ENDED)
    arrivals, ends = (np.sort(column.drop_nulls().to_numpy()) for column in times)
    events = np.sort(np.concatenate([arrivals, ends]), kind="stable")
    spans = []
    for piece in np.split(events, _holes(jobs, events, arrivals)) if len(events) else ():
        arrived, ended = (moments[(moments >= piece[0]) & (moments <= piece[-1])] for moments in (arrivals, ends))
        if len(ended) and len(arrived) >= _FEWEST_IN_A_PIECE:
            spans.append((ended[0], arrived[-1]))
    return clipped(spans, None, None)


def _holes(jobs: pl.DataFrame, events: NDArray[np.int64], arrivals: NDArray[np.int64]) -> list[int]:
    """The index of the first event after each silence, without an arrival or an end, in which the log lacks jobs."""
    silences, holes = np.diff(events), []
    submissions, heard_s = len(np.unique(arrivals // HOUR)), int(events[-1] - events[0])
    for at in sorted(np.flatnonzero(silences > _LEAST_HOLE_S), key=lambda at: -silences[at]):
        begin, end = int(events[at]), int(events[at + 1])
        if submissions * (end - begin) < _MISSED_SUBMISSIONS * (heard_s - (end - begin)):
            break
        heard_s -= end - begin
        # A cluster that is full of long jobs is silent too.
        through, run_s = jobs.select(((begin >= BEGAN) & (end <= STOPPED)).sum(), pl.sum("run_s")).row(0)
        stays_busy = through and 2 * through * (events[-1] - events[0]) >= run_s
        if _weekday_s(end) - _weekday_s(begin) > _LEAST_HOLE_S and not stays_busy:
            holes.append(int(at) + 1)
    return sorted(holes)


def _weekday_s(moment: int) -> int:
    """The seconds from Mondays to Fridays up to the moment. Unix time begins on a Thursday."""
    weeks, into = divmod(moment + 3 * DAY, 7 * DAY)
    return weeks * 5 * DAY + min(into, 5 * DAY)


def settle_coverage(jobs: pl.DataFrame, known: tuple[Span, ...], estimated: tuple[Span, ...]) -> tuple[Span, ...]:
    """The spans that all sources cover together. A tiny log, or one burst of jobs, counts from first to last."""
    spans = _joined([*((*span, _KNOWN_SLIVER_S) for span in known), *((*span, DAY) for span in estimated)])
    stopped = pl.when(RUNAWAY).then(BEGAN + pl.col("time_limit_s")).otherwise(STOPPED)
    first, last, share_inside = jobs.select(
        first=pl.min_horizontal(pl.col("submit").dt.epoch("s"), _ARRIVED, BEGAN).min(),
        last=pl.max_horizontal(_ARRIVED, pl.col("end").dt.epoch("s"), stopped).max(),
        share_inside=pl.any_horizontal(_ENDED < 0, *(_ENDED.is_between(*span) for span in spans)).mean(),
    ).row(0)
    if known or (jobs.height >= _ENOUGH_JOBS and (share_inside or 0) >= 0.25):
        # Slurm may have been asked for a period that begins before its records do.
        return clipped(spans, first, None)
    return clipped([(first, last)], None, None) if first is not None else ()


def union(spans: Iterable[Span], *, estimated: bool) -> tuple[Span, ...]:
    return _joined((*span, DAY if estimated else _KNOWN_SLIVER_S) for span in spans)


def _joined(spans: Iterable[tuple[int, int, int]]) -> tuple[Span, ...]:
    """Merges spans, each given with the longest gap to close beside it. Estimated edges can be a day short."""
    joined: list[Span] = []
    earlier_sliver_s = 0
    for begin, end, sliver_s in sorted(spans):
        if joined and begin < joined[-1][1] + max(sliver_s, earlier_sliver_s):
            begin, before = joined.pop()
            end, sliver_s = max((end, sliver_s), (before, earlier_sliver_s))
        joined.append((begin, end))
        earlier_sliver_s = sliver_s
    return tuple(joined)


def clipped(spans: Iterable[Span], since: float | None, until: float | None) -> tuple[Span, ...]:
    cut = ((int(max(begin, since or begin)), int(min(end, until or end))) for begin, end in spans)
    return tuple((begin, end) for begin, end in cut if begin < end)


def without(spans: Sequence[Span], lost: Span) -> tuple[Span, ...]:
    return (*clipped(spans, None, lost[0] or -1), *clipped(spans, lost[1], None))


def seconds_in(spans: Iterable[Span], period: Span) -> int:
    return sum(max(0, min(end, period[1]) - max(begin, period[0])) for begin, end in spans)
