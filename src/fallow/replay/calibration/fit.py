"""How well a replay reproduces the log's recorded waits and use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

import numpy as np
import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.jobs.waits import WaitStats
from fallow.model.steps import Steps, buckets, timeline
from fallow.model.units import DAY, MINUTE
from fallow.replay.calibration.divergence import Divergence, find_divergence
from fallow.replay.calibration.omissions import Input
from fallow.replay.result import Replay, run_stats

c = pl.col
Grade = Literal["good", "fair", "poor"]
Figure = Literal["mean_wait_s", "p95_wait_s", "median_wait_s", "daily_use_error_pct"]
_GRADES: tuple[Grade, ...] = ("good", "fair", "poor")
_POINTS, _JOBS_FOR_A_GRADE = 120, 20
_STARTED = c("eligible_s") + c("wait_s")
_GOOD_USE_ERROR_PCT, _FAIR_USE_ERROR_PCT = 5, 15


@dataclass(frozen=True)
class Fit:
    """Recorded and replayed figures for the same jobs: those that arrived from `since` on, or all.

    `daily_use_error_pct` is the mean difference in a day's use, in points of capacity. `earlier_mean_wait_ratio` is
    replayed over recorded before `since`. `timeline` has the mean number of waiting jobs in both, from each `time`.
    `by_partition` has the `name`, `jobs`, both mean waits and the `grade` of each, if there are several. A fit that is
    not good has a `divergence`.
    """

    grade: Grade
    worst_figure: Figure
    since: datetime | None
    recorded: WaitStats
    replayed: WaitStats
    daily_use_error_pct: float | None
    earlier_mean_wait_ratio: float | None
    timeline: pl.DataFrame
    earlier_grade: Grade | None = None
    by_partition: pl.DataFrame | None = None
    divergence: Divergence | None = None

    def with_partitions_renamed(self, names: Mapping[str, str]) -> "Fit":
        rows, found = self.by_partition, self.divergence
        return replace(
            self,
            by_partition=None if rows is None else rows.with_columns(c("name").replace_strict(names, default=None)),
            divergence=found and replace(found, partition=names.get(found.partition or "")),
        )


def measure_fit(
    baseline: Replay, scope: Scope, absent: Collection[Input] | None, since: int | None = None, until: int | None = None
) -> Fit | None:
    """Grade the replay between `since` and `until`. None if the log records no waits there.

    `absent` are the Slurm model's missing inputs. A textbook policy has None, since no input would mend it.
    """
    is_later = c("arrival_s") >= since if since is not None else pl.lit(True)
    is_graded = c("counted") & is_later & (c("arrival_s") < until if until is not None else pl.lit(True))
    columns = (
        "user",
        "partition",
        "size",
        "counted",
        is_graded.alias("graded"),
        (c("counted") & ~is_later).alias("early"),
    )
    record = baseline.recorded(*columns).drop_nulls("wait_s")
    replay = baseline.jobs.select(*columns, "job", "eligible_s", "wait_s", "run_s", "is_first")
    if baseline.jobs["recorded_wait_s"].has_nulls():
        replay = replay.join(record, on="job", how="semi")
    if not record["graded"].any() or scope.period is None:
        return None
    later, earlier = ([runs.filter(part) for runs in (record, replay)] for part in ("graded", "early"))
    recorded, replayed = map(run_stats, later)
    _, edges = buckets(*scope.period, most=_POINTS)
    used = [Steps.of(runs, _STARTED, _STARTED + c("run_s"), c("size")) for runs in (record, replay)]
    use_error = _daily_use_error(used, scope, max(scope.period[0], since or 0), until or scope.period[1])
    grade, worst = _graded(recorded, replayed, use_error)
    earlier_grade = ratio = None
    if since is not None and earlier[0].height:
        before, after = map(run_stats, earlier)
        earlier_grade, _ = _graded(before, after, _daily_use_error(used, scope, scope.period[0], since))
        ratio = after.mean_wait_s / before.mean_wait_s if before.mean_wait_s else None
    waiting = {
        f"{side}_waiting_jobs": Steps.of(runs.filter("counted"), c("eligible_s"), _STARTED, pl.lit(1)).means(edges)
        for side, runs in (("recorded", record), ("replayed", replay))
    }
    return Fit(
        grade=grade,
        worst_figure=worst,
        since=None if since is None else datetime.fromtimestamp(since, UTC),
        recorded=recorded,
        replayed=replayed,
        daily_use_error_pct=use_error,
        earlier_mean_wait_ratio=ratio,
        timeline=timeline(edges, **waiting),
        earlier_grade=earlier_grade,
        by_partition=_by_partition(*later),
        divergence=None if grade == "good" or absent is None else find_divergence(record, replay, edges, absent),
    )


def grade_of_mean(recorded_s: float, replayed_s: float, jobs: int) -> Grade | None:
    """The grade of a group's mean wait, if it has enough jobs for one."""
    return _GRADES[_misfit(recorded_s, replayed_s, 0)] if jobs >= _JOBS_FOR_A_GRADE else None


def _graded(recorded: WaitStats, replayed: WaitStats, use_error_pct: float | None) -> tuple[Grade, Figure]:
    # The median is often next to nothing, so it is judged on the scale of the mean.
    slack_s = {"mean_wait_s": 0, "p95_wait_s": 0, "median_wait_s": recorded.mean_wait_s / 4}
    misfits: dict[Figure, int] = {
        figure: _misfit(getattr(recorded, figure), getattr(replayed, figure), slack_s[figure])
        for figure in ("mean_wait_s", "p95_wait_s", "median_wait_s")
    }
    misfits["daily_use_error_pct"] = sum(
        (use_error_pct or 0) > bar for bar in (_GOOD_USE_ERROR_PCT, _FAIR_USE_ERROR_PCT)
    )
    worst = max(misfits, key=misfits.__getitem__)
    return _GRADES[misfits[worst]], worst


def _by_partition(record: pl.DataFrame, replay: pl.DataFrame) -> pl.DataFrame | None:
    """The partitions with the most jobs first. A job counts for the partition in which it ran in the record."""
    if record["partition"].drop_nulls().n_unique() < 2:
        return None
    before, after = (runs.drop_nulls("partition").partition_by("partition", as_dict=True) for runs in (record, replay))
    rows = []
    for key, runs in before.items():
        old, new = run_stats(runs), run_stats(after[key])
        grade = grade_of_mean(old.mean_wait_s, new.mean_wait_s, old.jobs)
        rows.append((key[0], old.jobs, old.mean_wait_s, new.mean_wait_s, grade))
    names = ["name", "jobs", "recorded_mean_wait_s", "replayed_mean_wait_s", "grade"]
    return pl.DataFrame(rows, names, schema_overrides={"grade": pl.String}, orient="row").sort(
        "jobs", "name", descending=[True, False]
    )


def _daily_use_error(used: list[Steps], scope: Scope, begin: int, end: int) -> float | None:
    edges = np.arange(begin, end + 1, DAY, dtype=np.float64)
    if len(edges) < 3 or not scope.capacity:
        return None
    recorded, replayed = (steps.means(edges) for steps in used)
    return 100 * float(np.abs(recorded - replayed).mean()) / scope.capacity


def _misfit(recorded: float, replayed: float, slack_s: float) -> int:
    """0 within 25%, 1 within a factor of 2, else 2."""
    ratio = replayed / max(recorded, 1)
    # A real scheduler looks at its queue about once a minute, so a difference of two minutes is ignored.
    if abs(recorded - replayed) <= max(2 * MINUTE, slack_s) or 0.75 <= ratio <= 1.25:
        return 0
    return 1 if 0.5 <= ratio <= 2 else 2
