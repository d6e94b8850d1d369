"""Filling in what the site has not stated, from the record."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fallow.model.progress import report_progress
from fallow.model.scope import Scope
from fallow.model.steps import Steps, timeline
from fallow.model.units import DAY, MINUTE
from fallow.replay.slurm.evidence import daily_shortages, user_ceilings
from fallow.replay.slurm.model import replay_slurm
from fallow.replay.slurm.world import World

_FEWEST_JOBS, _SHORTEST_S = 200, 4 * DAY
# Fair share's weight, as a multiple of that of a week's age.
_FAIR_SHARE_WORTH, _WEEKS_AGE = (1, 4), 10_080
# An estimate is kept if it leaves the error at most this many times as large. The record shows capacity directly,
# so that needs only to do no harm. Fair share is a guess at the configuration, and must explain much.
_FAIR_SHARE_BAR, _CAPS_BAR, _CAPACITY_BAR = 0.75, 0.98, 1.1


@dataclass(frozen=True)
class Inferred:
    """`user_caps` has a `name` and a `cap`. `daily_capacity` has a `capacity` from each `time`, if it was inferred."""

    fair_share: bool
    user_caps: pl.DataFrame
    daily_capacity: pl.DataFrame | None
    mean_capacity_pct: float | None


def calibrate(world: World, scope: Scope, split: int) -> tuple[World, Inferred | None, int]:
    """The world with the estimates, what they are, and the replays used. Only jobs before `split` judge them."""
    recorded = world.jobs.filter("counted").drop_nulls("recorded_wait_s")
    if scope.traits or scope.period is None or scope.period[1] - scope.period[0] < _SHORTEST_S:
        return world, None, 0
    if split <= scope.period[0] or recorded.filter(pl.col("arrival_s") < split).height * 2 < _FEWEST_JOBS:
        return world, None, 0
    report_progress("Calibrating the model")
    given, site = world, world.site
    errors: list[float] = []

    def better(current: World, candidates: list[World], bar: float) -> World:
        if not candidates:
            return current
        if not errors:
            errors.append(_error(current, split))
        tried = [_error(candidate, split) for candidate in candidates]
        kept = min(tried) <= bar * errors[0]
        errors[0] = min(tried) if kept else errors[0]
        errors.extend(tried)
        return candidates[int(np.argmin(tried))] if kept else current

    if not site.lines and recorded["user"].n_unique() > 1:
        world = better(world, [_with_fair_share(world, worth) for worth in _FAIR_SHARE_WORTH], _FAIR_SHARE_BAR)
    if not (site.qos or site.associations) and (caps := user_ceilings(world, (scope.period[0], split))):
        world = better(world, [replace(world, user_caps=caps)], _CAPS_BAR)
    if not scope.knows_outages and (outages := daily_shortages(world, scope.covers)).height:
        world = better(world, [replace(world, outages=outages)], _CAPACITY_BAR)
    return world, None if world is given else _describe(given, world, scope), len(errors)


def _with_fair_share(world: World, worth: int) -> World:
    settings = replace(world.scheduling, multifactor=True, weight_age=_WEEKS_AGE, weight_fair_share=worth * _WEEKS_AGE)
    return replace(world, scheduling=settings)


def _error(world: World, split: int) -> float:
    """By what factor a typical job's wait is off, as a logarithm. Unlike the mean wait, it cannot be right by luck."""
    jobs = replay_slurm(world.until(split)).jobs.filter("counted")
    slack = 10 * MINUTE
    return float(
        jobs.select(((pl.col("wait_s") + slack) / (pl.col("recorded_wait_s") + slack)).log().abs().mean()).item()
    )


def _describe(given: World, world: World, scope: Scope) -> Inferred:
    caps = pl.DataFrame(sorted(world.user_caps.items()), {"name": pl.String, "cap": pl.Int64}, orient="row")
    daily, mean_pct = None, None
    if world.outages is not given.outages and scope.period and scope.capacity:
        if world.pooled:
            main = world.jobs.group_by("island").agg(pl.sum("size")).sort("size")["island"][-1]
            worth = {main: scope.capacity / float(world.demands.capacity[main, 0])}
        else:
            worth = {number: float(node.amount(scope.resource)) for number, node in enumerate(world.cluster.nodes)}
        missing = pl.col("amount") * pl.col("node").replace_strict(worth, default=0)
        edges = np.arange(scope.period[0] // DAY * DAY, scope.period[1] + DAY, DAY, dtype=np.float64)
        capacity = scope.capacity - Steps.of(world.outages, pl.col("start"), pl.col("end"), missing).means(edges)
        daily, mean_pct = timeline(edges, capacity=capacity.round(3)), 100 * float(capacity.mean()) / scope.capacity
    return Inferred(world.scheduling != given.scheduling, caps, daily, mean_pct)
