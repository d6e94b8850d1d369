"""The stretches of time in which a log holds every job. Use is measured only inside them."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from fallow.model.jobs.table import ARRIVAL, BEGAN, RAN, RUNAWAY, STOPPED, UNFINISHED
from fallow.model.units import DAY, MINUTE

# Start and end, in Unix seconds.
Span = tuple[int, int]
# With fewer jobs than this, a log's first and last jobs do not show which period it covers.
_ENOUGH_JOBS = 50
_SILENCE_S = 14 * DAY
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
    # Where nothing arrives or ends for weeks, a part of the log is missing.
    for piece in np.split(events, np.flatnonzero(np.diff(events) > _SILENCE_S) + 1) if len(events) else ():
        arrived, ended = (moments[(moments >= piece[0]) & (moments <= piece[-1])] for moments in (arrivals, ends))
        if len(ended) and len(arrived) >= _FEWEST_IN_A_PIECE:
            spans.append((ended[0], arrived[-1]))
    return clipped(spans, None, None)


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
