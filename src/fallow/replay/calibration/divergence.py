"""Where and when a replay parts from the record, and which missing input would explain that."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from fallow.model.steps import Floats, Steps
from fallow.replay.calibration.omissions import Input

c = pl.col
_STARTED = c("eligible_s") + c("wait_s")
# Use that differs by less than this share is the same, so that only the order of jobs differs.
_SAME_USE = 0.05
_ONE_USERS_SHARE = 0.6


@dataclass(frozen=True)
class Divergence:
    """The shortest stretch with half of the difference in waiting, in the `partition` that has the most of it.

    The counts are that partition's mean number of waiting jobs then. `missing` is the likeliest input to explain it.
    """

    partition: str | None
    since: datetime
    until: datetime
    recorded_waiting_jobs: float
    replayed_waiting_jobs: float
    missing: Input | None


def find_divergence(
    recorded: pl.DataFrame, replayed: pl.DataFrame, edges: Floats, absent: Collection[Input]
) -> Divergence:
    """Both tables have a row for each run, of which those that are `graded` count."""
    gaps = _gaps(recorded.filter("graded"), replayed.filter("graded"), "partition")
    partition, gap_s = gaps.sort(c("gap_s").abs(), "partition").row(-1)
    own = [runs.filter("graded", c("partition").eq_missing(partition)) for runs in (recorded, replayed)]
    before, after = (Steps.of(runs, c("eligible_s"), _STARTED, pl.lit(1)).means(edges) for runs in own)
    total = np.append(0, ((after - before) * (1 if gap_s > 0 else -1)).clip(min=0).cumsum())
    ends = np.searchsorted(total, total + total[-1] / 2).clip(np.arange(len(total)) + 1)
    first = int(np.where(ends < len(total), ends - np.arange(len(total)), len(total)).argmin())
    last = int(ends[first])
    span = edges[[first, last]]
    used = [Steps.of(runs, _STARTED, _STARTED + c("run_s"), c("size")).means(span)[0] for runs in (recorded, replayed)]
    waiting = [runs.with_columns(wait_s=_STARTED.clip(*span) - c("eligible_s").clip(*span)) for runs in own]
    suspects = _suspects(waiting[0], waiting[1], used[0], used[1], waits_longer=gap_s > 0)
    return Divergence(
        partition if gaps.height > 1 else None,
        datetime.fromtimestamp(span[0], UTC),
        datetime.fromtimestamp(span[1], UTC),
        float(before[first:last].mean()),
        float(after[first:last].mean()),
        next((name for name in suspects if name in absent), None),
    )


def _gaps(recorded: pl.DataFrame, replayed: pl.DataFrame, key: str) -> pl.DataFrame:
    """How much longer the jobs of each `key` waited in the replay, in all."""
    both = pl.concat(runs.select(key, gap_s=sign * c("wait_s")) for sign, runs in ((-1, recorded), (1, replayed)))
    return both.group_by(key).agg(pl.sum("gap_s"))


def _suspects(
    recorded: pl.DataFrame, replayed: pl.DataFrame, recorded_use: float, replayed_use: float, *, waits_longer: bool
) -> tuple[Input, ...]:
    """The inputs that would explain the stretch, the likeliest first."""
    if waits_longer and recorded_use > (1 + _SAME_USE) * replayed_use:
        return "nodes", "preemption", "settings"
    if waits_longer:
        return "preemption", "settings", "nodes", "limits"
    by_user = _gaps(recorded, replayed, "user").drop_nulls()["gap_s"].clip(upper_bound=0).to_numpy()
    if len(by_user) > 1 and by_user.min() < _ONE_USERS_SHARE * by_user.sum():
        return "limits", "eligible_times", "features", "settings", "down_time"
    # Jobs that waited beside idle hardware were held back by something.
    if recorded_use < (1 - _SAME_USE) * replayed_use:
        return "down_time", "features", "eligible_times", "limits", "nodes", "settings"
    return "settings", "features", "eligible_times", "limits", "preemption", "down_time"
