"""What a replay comes to, and whether a change does harm."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Any, Literal

import polars as pl

from fallow.analysis.waits import size_class
from fallow.model.units import MINUTE
from fallow.model.waits import WaitStats, wait_stats

Harm = Literal["large_jobs", "longest_wait", "tail", "users"]
MAX_SIZE_RISE_PCT = 50
MAX_LONGEST_RISE_PCT = 100
MAX_TAIL_RISE_PCT = 20
MAX_USER_RISE_PCT = 20
_FEWEST_IN_A_CLASS = 20


@dataclass(frozen=True)
class Outcome:
    """Of one replay, or the mean of several. `by_user` and `by_size` have each group's `jobs` and `mean_wait_s`."""

    stats: WaitStats
    used_pct: float | None
    engine_s: float
    by_user: pl.DataFrame
    by_size: pl.DataFrame


def outcome_of(jobs: pl.DataFrame, capacity: int | None, engine_s: float) -> Outcome:
    """`jobs` is a replay's table with `size`. Use is measured from the first counted arrival to the last."""
    counted = jobs.select("user", "size", "run_s", "wait_s", "arrival_s", "counted").filter("counted")
    begin, end = counted.select(begin=pl.min("arrival_s"), end=pl.max("arrival_s")).row(0)
    held_s = (pl.col("start_s") + pl.col("run_s")).clip(begin, end) - pl.col("start_s").clip(begin, end)
    used = jobs.select((held_s * pl.col("size")).sum()).item()
    figures = {"jobs": pl.len(), "mean_wait_s": pl.mean("wait_s")}
    sized = counted.with_columns(pl.col("size").ceil().cast(pl.Int64))
    by_size = sized.group_by(size_class(sized)).agg(smallest=pl.min("size"), largest=pl.max("size"), **figures)
    return Outcome(
        stats=wait_stats(counted),
        used_pct=100 * used / capacity / (end - begin) if capacity and end > begin else None,
        engine_s=engine_s,
        by_user=counted.drop_nulls("user").group_by(name="user").agg(**figures).sort("name"),
        by_size=by_size.sort("class").drop("class"),
    )


def mean_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    """Of replays of the same jobs."""

    def mean(values: Sequence[Any]) -> Any:
        return None if None in values else fmean(values)

    def merged(tables: list[pl.DataFrame]) -> pl.DataFrame:
        return tables[0].with_columns(mean_wait_s=sum(table["mean_wait_s"] for table in tables) / len(tables))

    jobs, *figures = zip(*(astuple(outcome.stats) for outcome in outcomes), strict=True)
    return Outcome(
        WaitStats(jobs[0], *map(mean, figures)),
        mean([outcome.used_pct for outcome in outcomes]),
        fmean(outcome.engine_s for outcome in outcomes),
        merged([outcome.by_user for outcome in outcomes]),
        merged([outcome.by_size for outcome in outcomes]),
    )


def change_pct(before: float | None, after: float | None) -> float | None:
    return 100 * (after / before - 1) if before and after is not None else None


def harm(before: Outcome, after: Outcome, allowance: float = 1.0) -> Harm | None:
    """A shorter mean must not come from starving large jobs, or from favouring one user's many jobs.

    `allowance` scales how much each figure may rise.
    """

    def too_high(old: float | None, new: float | None, most_pct: float, slack_s: float = 0) -> bool:
        return old is not None and new is not None and new > max(old * (1 + allowance * most_pct / 100), old + slack_s)

    # A class that hardly waited is not starved by a wait that is short for this cluster.
    slack_s = allowance * max(10 * MINUTE, before.stats.mean_wait_s / 2)
    classes = zip(before.by_size["jobs"], before.by_size["mean_wait_s"], after.by_size["mean_wait_s"], strict=True)
    if any(jobs >= _FEWEST_IN_A_CLASS and too_high(old, new, MAX_SIZE_RISE_PCT, slack_s) for jobs, old, new in classes):
        return "large_jobs"
    if too_high(before.stats.max_wait_s, after.stats.max_wait_s, MAX_LONGEST_RISE_PCT):
        return "longest_wait"
    if too_high(before.stats.p99_wait_s, after.stats.p99_wait_s, MAX_TAIL_RISE_PCT):
        return "tail"
    return "users" if too_high(before.stats.mean_user_wait_s, after.stats.mean_user_wait_s, MAX_USER_RISE_PCT) else None
