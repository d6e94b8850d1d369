"""The stretches of time in which a log holds every job. Use is measured only inside them."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from fallow.model.jobs import ARRIVAL, BEGAN, RAN, RUNAWAY, STOPPED, UNFINISHED
from fallow.model.units import DAY

# From and until, in Unix seconds.
Span = tuple[int, int]
# With fewer jobs than this, a log's edges and silences say nothing about the period that it was taken for.
ENOUGH_JOBS = 200
_SILENCE_S = 14 * DAY


def estimate_coverage(jobs: pl.DataFrame) -> tuple[Span, ...]:
    """For a log that does not say what period it was taken for.

    Such a log has the jobs that were alive in some period. Before its first end only the long-lived ones show, and
    after its last arrival the cluster seems to drain, so counting those edges would understate use.
    """
    stopped = pl.when(RUNAWAY).then(BEGAN + pl.col("time_limit_s")).otherwise(STOPPED)
    times = jobs.select(
        # A job that has not started may have an eligible time in the future.
        arrival=pl.when(RAN).then(pl.coalesce(ARRIVAL, BEGAN)).otherwise(pl.col("submit").dt.epoch("s")),
        began=BEGAN,
        seen=pl.max_horizontal(pl.col("end").dt.epoch("s"), stopped),
        ended=pl.when(~UNFINISHED).then(STOPPED),
    )
    arrivals, ends = (np.sort(times[name].drop_nulls().to_numpy()) for name in ("arrival", "ended"))
    events = np.union1d(arrivals, ends)
    spans = []
    # Where nothing arrives or ends for weeks, a part of the log is missing. A few jobs beyond such a gap are strays.
    for piece in np.split(events, np.flatnonzero(np.diff(events) > _SILENCE_S) + 1) if len(events) else ():
        arrived, ended = (moments[(moments >= piece[0]) & (moments <= piece[-1])] for moments in (arrivals, ends))
        if len(arrived) >= ENOUGH_JOBS:
            has_edges = len(ended) and np.median(arrived) > ended[0]
            spans.append((int(ended[0]), int(arrived[-1])) if has_edges else (int(piece[0]), int(piece[-1])))
    first, last = times.select(
        first=pl.min_horizontal("arrival", "began").min(), last=pl.max_horizontal("arrival", "seen").max()
    ).row(0)
    return clipped(spans, None, None) or clipped([(first, last)] if first is not None else [], None, None)


def union(spans: Iterable[Span]) -> tuple[Span, ...]:
    """Estimated edges fall a little short, so logs of neighbouring periods leave slivers. Those under a day close."""
    joined: list[Span] = []
    for begin, end in sorted(spans):
        if joined and begin < joined[-1][1] + DAY:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((begin, end))
    return tuple(joined)


def clipped(spans: Iterable[Span], since: float | None, until: float | None) -> tuple[Span, ...]:
    cut = ((int(max(begin, since or begin)), int(min(end, until or end))) for begin, end in spans)
    return tuple((begin, end) for begin, end in cut if begin < end)
