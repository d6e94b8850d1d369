"""The site's order of jobs, learned from the priorities that the log records.

A recorded priority includes the age that the job had when it started. That is taken out, and the replay adds its own.
The weight of age comes from the priorities alone. One fitted to the waits could put each job at its recorded start.
"""

from dataclasses import replace

import polars as pl

from fallow.model.units import DAY, HOUR, MINUTE
from fallow.replay.changes.priority import weight_scale
from fallow.replay.scenario import Scenario
from fallow.slurm.scheduling import Scheduling

c = pl.col
_MAX_AGES_S = (*(hours * HOUR for hours in (2, 6, 12)), *(days * DAY for days in (1, 2, 3, 5, 7, 10, 14, 30)))
_ALIKE = ("user", "account", "partition", "qos", "size", "limit_s")
_IS_LIKE_LAST = c("alike").diff() == 0
_TOGETHER_S, _APART_S = 5 * MINUTE, 30 * MINUTE
_FEWEST_PAIRS, _EXPLAINED_SHARE, _TOLERANCE = 10, 0.25, 0.1
_KNOWN_SHARE, _RISES_WITH_WAIT = 0.9, 0.1
_BATCH_GAP_S, _SAME_LEVEL = HOUR, 0.05


def with_recorded_priority(scenario: Scenario, split: int) -> Scenario | None:
    """None unless the jobs before `split` have priorities that say more than their order of arrival and their age."""
    waited = pl.coalesce("recorded_wait_s", c("cancelled_s") - c("arrival_s"))
    priority = pl.when(c("priority") > 0).then(c("priority").cast(pl.Float64))
    jobs = scenario.jobs.select("submit_s", "arrival_s", wait_s="recorded_wait_s", priority=priority)
    earlier = jobs.filter(c("arrival_s") < split).drop_nulls("wait_s")
    if earlier["priority"].count() < _KNOWN_SHARE * earlier.height:
        return None
    jobs = jobs.hstack(scenario.jobs.select(alike=pl.struct(_ALIKE).hash().reinterpret(signed=True) // 4))
    earlier = jobs.filter(c("arrival_s") < split).drop_nulls()
    if not (earlier.sort("submit_s", "priority", descending=[False, True])["priority"].diff() > 0).any():
        return None
    rate, max_age_s = _ageing(earlier)
    # Age that cannot be taken out would carry each job's recorded wait into the replay.
    apart = (c(name) - c(name).mean().over("alike") for name in ("priority", "wait_s"))
    if not rate and earlier.select(pl.corr(*apart).fill_nan(0)).item() > _RISES_WITH_WAIT:
        return None
    settings = replace(scenario.scheduling, multifactor=True, weight_age=round(rate * max_age_s), max_age_s=max_age_s)
    # Later changes to priority would scale up a small weight of age, and these points with it.
    scale = weight_scale(settings)
    points = priority - rate * waited.clip(upper_bound=max_age_s)
    # A job's other entries have no wait of their own.
    points = pl.when(c("entry_of").diff().ne_missing(0)).then(points.fill_null(points.median())).forward_fill()
    low, high = earlier.select(c("priority").quantile([0.05, 0.95])).item()
    even = _by_batch(jobs.hstack(scenario.jobs.select(points=points)), _SAME_LEVEL * (high - low))
    return replace(
        scenario.with_jobs(scenario.jobs.with_columns(recorded_priority=scale * (even - even.min() + 1))),
        scheduling=replace(settings, weight_age=scale * settings.weight_age),
        recorded_points=max(1, round(scale * (high - low))),
    )


def _by_batch(jobs: pl.DataFrame, tolerance: float) -> pl.Series:
    """Gives like jobs that came together their median. They had one fair share at any moment, so went in turn."""
    jobs = jobs.with_row_index("row").sort("alike", "submit_s", "row")
    gap_s = c("submit_s").diff()
    is_close = (gap_s == 0) | ((gap_s <= _BATCH_GAP_S) & (c("points").diff().abs() <= tolerance))
    jobs = jobs.with_columns(batch=(~(_IS_LIKE_LAST & is_close).fill_null(False)).cum_sum())
    return jobs.with_columns(c("points").median().over("batch")).sort("row")["points"]


def _ageing(jobs: pl.DataFrame) -> tuple[float, int]:
    """Points for a second of age, and the age at which they stop, from pairs of jobs that differ only in their age.

    Those are alike, and either started together or were submitted together.
    """
    jobs = jobs.with_columns(began=c("arrival_s") + c("wait_s")).sort("alike", "began", maintain_order=True)
    jobs = jobs.filter(pl.struct("alike", "submit_s", c("began") // (2 * _APART_S)).is_first_distinct())
    is_pair = _IS_LIKE_LAST & ((c("began").diff() <= _TOGETHER_S) | (c("submit_s").diff() == 0))
    waits = c("wait_s"), c("wait_s").shift()
    pairs = jobs.select(
        younger_s=pl.min_horizontal(waits),
        older_s=pl.max_horizontal(waits),
        gained=c("priority").diff() * c("wait_s").diff().sign(),
        is_pair=is_pair,
    ).filter("is_pair", c("older_s") - c("younger_s") >= _APART_S)
    # Limits on accruing keep some jobs from ageing, so only those that gained tell the rate.
    rose = pairs.filter(c("gained") > 0).with_columns(rate=c("gained") / (c("older_s") - c("younger_s")))
    rate = rose.select(pl.median("rate")).item() or 0.0
    # Priorities are whole numbers, and up to a calculation period old.
    expected = rate * (c("older_s") - c("younger_s"))
    aged = rose.filter(
        (c("gained") - expected).abs() <= pl.max_horizontal(_TOLERANCE * expected, 1 + rate * _TOGETHER_S)
    )
    if aged.height < max(_FEWEST_PAIRS, _EXPLAINED_SHARE * rose.height):
        return 0.0, Scheduling.max_age_s
    oldest_s = aged.select(c("younger_s").quantile(0.98)).item()
    reached_s = next((age_s for age_s in _MAX_AGES_S if age_s >= oldest_s), _MAX_AGES_S[-1])
    has_stopped = (pairs["younger_s"] >= reached_s).sum() >= _FEWEST_PAIRS
    return rate, reached_s if has_stopped else max(reached_s, Scheduling.max_age_s)
