"""The next step of each rate, or why a new price would not help."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from fallow.analysis.cluster.pools import CPU_POOL, PoolUse
from fallow.pricing.options import rounded
from fallow.pricing.response import Observation, learn_response

Verdict = Literal[
    "raise", "lower", "balanced", "both_full", "both_idle", "allocated_unused", "unresponsive", "nothing_to_balance",
    "no_rate", "too_short", "weights_changed",
]  # fmt: skip
MOST_STEP, DEAD_BAND_PCT = 1.5, 2
_DAMPING = 0.9
_FULL_PCT, _QUEUED_FULL_PCT, _LONG_QUEUE_PCT, _IDLE_PCT = 90, 85, 25, 35
_UNRESPONSIVE, _FARTHEST = 0.15, 100


@dataclass(frozen=True)
class Period:
    """The rates that were in force, by GPU type, and what came of them."""

    rates: Mapping[str, float]
    pools: tuple[PoolUse, ...]

    def pool(self, name: str) -> PoolUse | None:
        return next((pool for pool in self.pools if pool.name == name), None)

    def others(self, name: str) -> list[PoolUse]:
        """The pools that `name` is balanced against: the CPU pool, or without one, the other types of GPU."""
        return [cpus] if (cpus := self.pool(CPU_POOL)) else [pool for pool in self.pools if pool.name != name]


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


def next_step(name: str, periods: Sequence[Period], hold: Verdict | None = None) -> Step:
    """`hold` is the caller's reason to keep the rate. "allocated_unused" forbids only a rise."""
    last, rate = periods[-1], periods[-1].rates.get(name)
    own, others = last.pool(name), last.others(name)
    if not (own and others):
        return Step("nothing_to_balance", rate)
    other_pct = fmean(pool.duty_pct for pool in others)
    if hold in ("too_short", "weights_changed"):
        return Step(hold, rate, other_pct)
    if _is_full(own) and all(map(_is_full, others)):
        return Step("both_full", rate, other_pct)
    if max(own.duty_pct, other_pct) < _IDLE_PCT:
        return Step("both_idle", rate, other_pct)
    if hold and own.duty_pct > other_pct + DEAD_BAND_PCT:
        return Step(hold, rate, other_pct)
    if not rate:
        return Step("no_rate", None, other_pct)
    seen = [found for period in periods if (found := _observed(name, period))]
    response, now = learn_response(seen), seen[-1]
    # Types that are balanced against each other all move, so each goes only part of the way.
    part = 1 if last.pool(CPU_POOL) else len(others) / (len(others) + 1)
    wanted = part * _DAMPING * (response.price - now.price)
    proposed = rounded(rate * math.exp(max(-math.log(MOST_STEP), min(math.log(MOST_STEP), wanted))))
    verdict: Verdict = "raise" if proposed > rate else "lower"
    if max(abs(now.gap), abs(response.held_gap)) * other_pct <= DEAD_BAND_PCT or proposed == rounded(rate):
        verdict, proposed = "balanced", rate
    elif response.elasticity[2] < _UNRESPONSIVE:
        verdict, proposed = "unresponsive", rate
    farthest = math.log(_FARTHEST)
    low, high = (rate * math.exp(max(-farthest, min(farthest, end - now.price))) for end in response.balancing_price)
    least, middle, most = response.elasticity
    is_assumed, balancing = all(abs(each.price - now.price) < 0.02 for each in seen), (rounded(low), rounded(high))
    return Step(verdict, proposed, other_pct, len(seen), is_assumed, middle, (least, most), balancing)


def _is_full(pool: PoolUse) -> bool:
    return pool.duty_pct >= _FULL_PCT or (pool.duty_pct >= _QUEUED_FULL_PCT and pool.queue_pct >= _LONG_QUEUE_PCT)


def _load_pct(pool: PoolUse) -> float:
    """A pool's load: its duty cycle or, if it is overrun, the work that arrived."""
    is_overrun = _is_full(pool) or pool.offered_pct > 1.1 * pool.duty_pct
    return max(
        1, pool.duty_pct, pool.offered_pct * is_overrun, 100 * (_is_full(pool) and pool.queue_pct >= _LONG_QUEUE_PCT)
    )


def _observed(name: str, period: Period) -> Observation | None:
    own, others = period.pool(name), period.others(name)
    if not (own and others and period.rates.get(name)):
        return None
    theirs = fmean(math.log(period.rates.get(pool.name) or 1) for pool in others)
    gap = math.log(_load_pct(own) / fmean(map(_load_pct, others)))
    return Observation(math.log(period.rates[name]) - theirs, gap, _delay(own) - fmean(map(_delay, others)))


def _delay(pool: PoolUse) -> float:
    """The log of turnaround over run time. By Little's law, queued over running work equals wait over run time."""
    return math.log1p(pool.queue_pct / max(1, pool.duty_pct))
