"""The summary of a replay, and whether a change does harm."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from statistics import fmean
from typing import Any, Literal

import polars as pl

from fallow.analysis.cluster.waits import size_class
from fallow.model.jobs.waits import WaitStats
from fallow.model.units import HOUR, MINUTE
from fallow.recommend.evaluation.job_changes import as_whole_jobs, tally_of
from fallow.replay.result import Replay, run_stats
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.effects import HELD_SIZE, Effects
from fallow.replay.slurm.columns import PARTITION, QOS

Harm = Literal["size_class", "longest_wait", "tail", "users", "slowed", "preemptions", "record"]
MAX_SIZE_RISE_PCT = 50
MAX_LONGEST_RISE_PCT = 100
MAX_TAIL_RISE_PCT = 20
MAX_PREEMPTIONS_RISE_PCT = 10
_FEWEST_IN_A_CLASS, _HANDFUL = 20, 5


@dataclass(frozen=True)
class Outcome:
    """The summary of one replay, or the mean of several. The tables have each group's `jobs` and `mean_wait_s`.

    In `by_class`, a group is a `name` of the `kind` "qos" or "partition". The counted jobs held `work_hours`, apart
    from preempted runs. `tally` has fields of `JobChanges`.
    """

    stats: WaitStats
    used_pct: float | None
    engine_s: float
    by_user: pl.DataFrame
    by_size: pl.DataFrame
    by_class: pl.DataFrame
    effects: Effects | None = None
    preempted_runs: float = 0
    preempted_hours: float = 0
    suspended_runs: float = 0
    work_hours: float = 0
    tally: Mapping[str, float] = field(default_factory=dict)
    capacity: float | None = None
    # Every job that ran in the replay, counted or not, but for a backlog's.
    all_jobs: int = 0


def outcome_of(result: Replay, scenario: Scenario) -> Outcome:
    """Use is measured from the first counted arrival to the last."""
    jobs, effects, capacity = result.jobs, result.effects, scenario.mean_capacity
    columns = "user", "size", "run_s", "wait_s", "arrival_s", "counted", "qos", "partition", "preempted", "is_first"
    counted = jobs.select(*columns, "suspended").filter("counted")
    preempted = counted.filter("preempted")
    begin, end = counted.select(begin=pl.min("arrival_s"), end=pl.max("arrival_s")).row(0)
    held_s = (pl.col("start_s") + pl.col("run_s")).clip(begin, end) - pl.col("start_s").clip(begin, end)
    work_s = counted.select((pl.col("size") * pl.col("run_s")).filter(~pl.col("preempted")).sum()).item()
    counted = as_whole_jobs(jobs).select(counted.columns) if "part_of" in jobs.columns else counted
    used = jobs.select((held_s * (HELD_SIZE if effects else pl.col("size"))).sum()).item()
    figures = {"jobs": pl.sum("is_first"), "mean_wait_s": pl.mean("wait_s")}
    sized = counted.with_columns(pl.col("size").ceil().cast(pl.Int64))
    by_size = sized.group_by(size_class(sized)).agg(smallest=pl.min("size"), largest=pl.max("size"), **figures)
    classes = (
        counted.group_by(name=name).agg(**figures).select(pl.lit(kind).alias("kind"), pl.all())
        for kind, name in (("qos", QOS), ("partition", PARTITION))
    )
    return Outcome(
        stats=run_stats(counted),
        used_pct=100 * used / capacity / (end - begin) if capacity and end > begin else None,
        engine_s=result.engine_s,
        by_user=counted.drop_nulls("user").group_by(name="user").agg(**figures).sort("name"),
        by_size=by_size.sort("class"),
        by_class=pl.concat(classes).drop_nulls("name").sort("kind", "name"),
        effects=effects,
        preempted_runs=preempted.height,
        suspended_runs=int(counted["suspended"].sum()),
        preempted_hours=float((preempted["size"] * preempted["run_s"]).sum()) / HOUR,
        work_hours=work_s / HOUR,
        tally=tally_of(jobs, (begin, end), scenario.tally),
        all_jobs=int(jobs["is_first"].sum()),
        capacity=scenario.cluster.total(scenario.resource),
    )


def mean_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    """The mean of several replays of the same jobs."""

    def mean(values: Sequence[Any]) -> Any:
        return None if None in values else fmean(values)

    def mean_of_known(values: Sequence[Any]) -> Any:
        return mean([value for value in values if value is not None] or [None])

    def merged(tables: list[pl.DataFrame]) -> pl.DataFrame:
        return tables[0].with_columns(mean_wait_s=sum(table["mean_wait_s"] for table in tables) / len(tables))

    jobs, *figures = zip(*(astuple(outcome.stats) for outcome in outcomes), strict=True)
    effects = [astuple(outcome.effects) for outcome in outcomes if outcome.effects]
    return Outcome(
        WaitStats(jobs[0], *map(mean, figures)),
        mean([outcome.used_pct for outcome in outcomes]),
        fmean(outcome.engine_s for outcome in outcomes),
        merged([outcome.by_user for outcome in outcomes]),
        merged([outcome.by_size for outcome in outcomes]),
        merged([outcome.by_class for outcome in outcomes]),
        Effects(*map(mean_of_known, zip(*effects, strict=True))) if effects else None,
        fmean(outcome.preempted_runs for outcome in outcomes),
        fmean(outcome.preempted_hours for outcome in outcomes),
        fmean(outcome.suspended_runs for outcome in outcomes),
        fmean(outcome.work_hours for outcome in outcomes),
        {name: fmean(outcome.tally.get(name, 0) for outcome in outcomes) for own in outcomes for name in own.tally},
        outcomes[0].capacity,
        outcomes[0].all_jobs,
    )


def change_pct(before: float | None, after: float | None) -> float | None:
    return 100 * (after / before - 1) if before and after is not None else None


def harm(before: Outcome, after: Outcome, allowance: float = 1.0, *, users_pct: float = 0) -> Harm | None:
    """The first harm that a change does, such as starving large jobs or favouring one user's many jobs, or None.

    `allowance` scales how much each figure may rise. With users weighed equally, the wait may rise by `users_pct`.
    """

    def too_high(old: float | None, new: float | None, most_pct: float, floor_s: float = 0) -> bool:
        return old is not None and new is not None and new > max(old * (1 + allowance * most_pct / 100), floor_s)

    # A class is not starved while it waits no longer than 1 job in 20 does today.
    usual_s = max(10 * MINUTE, before.stats.p95_wait_s)
    if any(too_high(old, new, MAX_SIZE_RISE_PCT, usual_s) for old, new in _size_groups(before, after)):
        return "size_class"
    if too_high(before.stats.max_wait_s, after.stats.max_wait_s, MAX_LONGEST_RISE_PCT):
        return "longest_wait"
    if too_high(before.stats.p99_wait_s, after.stats.p99_wait_s, MAX_TAIL_RISE_PCT):
        return "tail"
    interrupted = [(before.preempted_runs, after.preempted_runs), (before.suspended_runs, after.suspended_runs)]
    if any(too_high(old, new, MAX_PREEMPTIONS_RISE_PCT, old + _HANDFUL) for old, new in interrupted):
        return "preemptions"
    saved_s = before.stats.mean_wait_s - after.stats.mean_wait_s
    if after.effects and 0 < saved_s < after.effects.mean_added_run_s:
        return "slowed"
    by_user = before.stats.mean_user_wait_s, after.stats.mean_user_wait_s
    return "users" if before.by_user.height > 1 and too_high(*by_user, users_pct) else None


def _size_groups(before: Outcome, after: Outcome) -> Iterator[tuple[float, float]]:
    """Mean waits before and after, by group of size classes. Classes are joined from the largest jobs down until a
    group has enough to judge. A handful is enough if the next class is common, since joining it would hide them.
    """
    classes = before.by_size.join(after.by_size, on="class").sort("class", descending=True)
    count = old_s = new_s = 0
    for jobs, old, new in classes.select("jobs", "mean_wait_s", "mean_wait_s_right").iter_rows():
        if count >= _HANDFUL and jobs >= _FEWEST_IN_A_CLASS:
            yield old_s / count, new_s / count
            count = old_s = new_s = 0
        count, old_s, new_s = count + jobs, old_s + jobs * old, new_s + jobs * new
        if count >= _FEWEST_IN_A_CLASS:
            yield old_s / count, new_s / count
            count = old_s = new_s = 0
