"""The next step of the rates, or why a new price would not help."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean
from typing import Literal

import numpy as np

from fallow.analysis.cluster.pools import CPU_POOL, PoolUse
from fallow.model.steps import Floats
from fallow.model.units import MONTH, rounded
from fallow.pricing.options import Bounds, round_rate
from fallow.pricing.response import Observations, learn_response

Verdict = Literal[
    "raise", "lower", "balanced", "within_variation", "at_floor", "at_ceiling", "both_full", "both_idle",
    "allocated_unused", "unresponsive", "nothing_to_balance", "no_rate", "too_short", "weights_changed",
]  # fmt: skip
MOST_STEP, DEAD_BAND_PCT = 1.5, 2
# A rate moves only if that is the right way with at least this probability.
SURE = 0.9
_DAMPING = 0.95
_FULL_PCT, _QUEUED_FULL_PCT, _LONG_QUEUE_PCT, _IDLE_PCT = 90, 85, 25, 35
# Demand can be flat over a stretch of prices and then fall, so a rate must first have moved this many times over.
_UNRESPONSIVE, _TRIED_ENOUGH = 0.15, 6


@dataclass(frozen=True)
class Period:
    """The rates that were in force, by GPU type, and what came of them."""

    rates: Mapping[str, float]
    pools: tuple[PoolUse, ...]
    length_s: float = MONTH

    def pool(self, name: str) -> PoolUse | None:
        return next((pool for pool in self.pools if pool.name == name), None)


@dataclass(frozen=True)
class Step:
    """The advice for one rate, learnt from `periods` periods. The response `is_assumed` until their prices differ."""

    verdict: Verdict
    next_rate: float | None = None
    other_duty_pct: float | None = None
    periods: int = 0
    is_assumed: bool = True
    elasticity: float | None = None
    elasticity_range: tuple[float, float] | None = None
    balancing_rate_range: tuple[float, float] | None = None


def next_steps(
    periods: Sequence[Period], bounds: Mapping[str, Bounds], holds: Mapping[str, Verdict] | None = None
) -> dict[str, Step]:
    """A step for each type in `bounds`. `holds` are reasons to keep a rate; "allocated_unused" forbids only a rise."""
    last, holds = periods[-1], holds or {}
    steps = {}
    for name in bounds:
        others = [pool.duty_pct for pool in last.pools if pool.name != name]
        verdict = _no_lever(name, last, holds.get(name)) or "balanced"
        steps[name] = Step(verdict, last.rates.get(name), fmean(others) if others and last.pool(name) else None)
    if movable := {name: bounds[name] for name, step in steps.items() if step.verdict == "balanced"}:
        steps |= _steered(_comparable(periods), movable, holds, steps)
    return {name: _within(step, last.rates.get(name), bounds[name]) for name, step in steps.items()}


def _no_lever(name: str, last: Period, hold: Verdict | None) -> Verdict | None:
    if not last.pool(name) or len(last.pools) < 2:
        return "nothing_to_balance"
    if hold in ("too_short", "weights_changed"):
        return hold
    if all(map(is_full, last.pools)):
        return "both_full"
    if all(pool.duty_pct < _IDLE_PCT for pool in last.pools):
        return "both_idle"
    return None if last.rates.get(name) else "no_rate"


def _steered(
    periods: Sequence[Period], bounds: Mapping[str, Bounds], holds: Mapping[str, Verdict], unmoved: Mapping[str, Step]
) -> dict[str, Step]:
    last, seen = periods[-1], _observed(periods)
    response, places = learn_response(seen), {pool.name: nth for nth, pool in enumerate(last.pools)}
    movable = np.array([name in bounds for name in places])
    rise, fall = response.chances(movable)
    ways = {name: _ways(seen, last, places[name], rise, fall) for name in bounds}
    least, most = np.zeros((2, len(places)))
    for name, (may_rise, may_fall) in ways.items():
        rate, limit, nth = last.rates[name], bounds[name], places[name]
        most[nth] = math.log(max(1, min(MOST_STEP, limit.ceiling / rate))) * (may_rise and name not in holds)
        least[nth] = math.log(min(1, max(1 / MOST_STEP, limit.floor / rate))) * may_fall
    changes = _DAMPING * response.best_change(least / _DAMPING, most / _DAMPING)
    duty_pct = fmean(pool.duty_pct for pool in last.pools)
    is_even = max(np.ptp(seen.load[-1]), np.ptp(response.expected_gaps)) * duty_pct <= DEAD_BAND_PCT
    # A rate that is held at a bound cannot help the others to a balance.
    is_stuck = np.array([any(ways.get(name, ())) and not (least[nth] or most[nth]) for name, nth in places.items()])
    movable = movable & ~is_stuck if (movable & ~is_stuck).any() else movable
    ranges, is_assumed, steps = response.balancing_changes(movable), bool(np.ptp(seen.price, axis=0).max() < 0.02), {}
    for name, (may_rise, may_fall) in ways.items():
        rate, limit, nth = last.rates[name], bounds[name], places[name]
        proposed = _rounded_step(rate, math.exp(changes[nth]))
        lowest, middle, highest = response.elasticities(nth)
        reasons: dict[Verdict, object] = {
            "balanced": is_even,
            "unresponsive": middle < _UNRESPONSIVE and np.ptp(seen.price[:, nth]) >= math.log(_TRIED_ENOUGH),
            "raise": proposed > round_rate(rate),
            "lower": proposed < round_rate(rate),
            "allocated_unused": may_rise and name in holds,
            "at_ceiling": may_rise and rate >= limit.ceiling,
            "at_floor": may_fall and rate <= limit.floor,
        }
        otherwise: Verdict = "balanced" if _is_level(seen, last, nth) else "within_variation"
        verdict = next((verdict for verdict, applies in reasons.items() if applies), otherwise)
        low, high = (round_rate(limit.clamped(rate * math.exp(min(end, 20)))) for end in ranges[nth])
        learnt = len(periods), is_assumed, middle, (lowest, highest), None if is_stuck[nth] else (low, high)
        proposed = proposed if verdict in ("raise", "lower") else rate
        steps[name] = Step(verdict, proposed, unmoved[name].other_duty_pct, *learnt)
    return steps


def _rounded_step(rate: float, factor: float) -> float:
    """Small rates get a third figure where two would overshoot the longest step."""
    proposed = round_rate(rate * factor)
    return proposed if max(proposed / rate, rate / proposed) <= 1.01 * MOST_STEP else rounded(rate * factor)


def _ways(seen: Observations, last: Period, nth: int, rise: Floats, fall: Floats) -> tuple[bool, bool]:
    """Whether a rate may rise, and fall.

    The fullest pool is not cut while full, nor the emptiest raised while idle.
    """
    is_jammed = is_full(last.pools[nth]) and seen.load[-1].argmax() == nth
    is_idle = last.pools[nth].duty_pct < _IDLE_PCT and seen.load[-1].argmin() == nth
    return bool(rise[nth] >= SURE and not is_idle), bool(fall[nth] >= SURE and not is_jammed)


def _is_level(seen: Observations, last: Period, nth: int) -> bool:
    others = np.delete(seen.load[-1], nth).mean()
    return bool(abs(seen.load[-1, nth] - others) * last.pools[nth].duty_pct <= DEAD_BAND_PCT)


def _within(step: Step, rate: float | None, bounds: Bounds) -> Step:
    """A rate that is out of bounds today is brought in at once, whatever the pools show."""
    if not (rate and step.next_rate) or (allowed := bounds.clamped(step.next_rate)) == step.next_rate:
        return step
    beyond: Verdict = "at_floor" if allowed > step.next_rate else "at_ceiling"
    return replace(step, next_rate=allowed, verdict=step.verdict if bounds.clamped(rate) == rate else beyond)


def is_full(pool: PoolUse) -> bool:
    return pool.duty_pct >= _FULL_PCT or (pool.duty_pct >= _QUEUED_FULL_PCT and pool.queue_pct >= _LONG_QUEUE_PCT)


def _load_pct(pool: PoolUse) -> float:
    """A pool's load: its duty cycle or, if it is overrun, the work that arrived."""
    is_overrun = is_full(pool) or pool.offered_pct > 1.1 * pool.duty_pct
    return max(
        1, pool.duty_pct, pool.offered_pct * is_overrun, 100 * (is_full(pool) and pool.queue_pct >= _LONG_QUEUE_PCT)
    )


def _comparable(periods: Sequence[Period]) -> list[Period]:
    """The latest periods in which the same pools existed, and the same had a price."""

    def shape(period: Period) -> set[tuple[str, bool]]:
        return {(pool.name, bool(period.rates.get(pool.name))) for pool in period.pools}

    return [*takewhile(lambda period: shape(period) == shape(periods[-1]), reversed(periods))][::-1]


def _observed(periods: Sequence[Period]) -> Observations:
    """Earlier loads count on today's capacity. By Little's law, queued over running work is wait over run time."""
    today = periods[-1].pools
    rows = [
        (
            math.log(period.rates.get(now.name) or 1),
            math.log(_load_pct(then) * max(1, then.capacity) / now.capacity),
            math.log1p(then.queue_pct / max(1, then.duty_pct)),
        )
        for period in periods
        for now in today
        if (then := period.pool(now.name))
    ]
    price, load, delay = np.array(rows).T.reshape(3, len(periods), len(today))
    is_gpu = np.array([pool.name != CPU_POOL for pool in today])
    months = np.array([period.length_s / MONTH for period in periods])
    variation = np.array([pool.variation_pct for pool in today], np.float64) / 100
    return Observations(price, load, delay - delay[:, ~is_gpu].sum(axis=1, keepdims=True), months, variation, is_gpu)
