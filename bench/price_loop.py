"""Seeded sites for the price loop, and how a rule fares on one."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.pricing.market import Behaviour, Market, MarketSimulation, Work, steered
from fallow.pricing.steering import next_step

PERIOD_S, RATE, ACCOUNTS = 30 * 86400, 40.0, 20
WITHIN_PCT, BY_PERIOD, PERIODS, FULL_PCT = 5, 8, 12, 85


def ten_percent(name, periods):
    gap = gap_pct(periods[-1])
    return periods[-1].rates[name] * (1 if abs(gap) <= 2 else 1.1 if gap > 0 else 0.9)


def fixed(name, periods):
    return periods[-1].rates[name]


class Linear(MarketSimulation):
    """Demand that falls in a straight line to nothing, which is not the shape that the controller's models have."""

    def _draw(self, name, work, mobile):
        margin = self._random.uniform(0, 1 / self.behaviour.elasticity, len(work.size))
        return replace(super()._draw(name, work, mobile), reservation_price=math.log(RATE) + np.append(margin, -margin))


@dataclass(frozen=True)
class Case:
    """`balancing` is the rate that evens the duty cycles without noise, if one does so short of filling both."""

    simulation: MarketSimulation
    balancing: float | None
    start: float

    def run(self, rule, start=None):
        return self.simulation.run(rule, {"gpu": start or self.start}, PERIODS)

    def compare(self):
        return {
            "fallow price": self.run(steered),
            "±10% a period": self.run(ten_percent),
            "the true speed-up, fixed": self.run(fixed, RATE),
            "the balancing rate, were it known": self.run(fixed, self.balancing),
        }


def gap_pct(period):
    return period.pool("gpu").duty_pct - period.pool(CPU_POOL).duty_pct


def settled_at(periods):
    """The first period from which the measured gap stays small to the end, counted from 1."""
    return max((nth + 2 for nth, period in enumerate(periods) if abs(gap_pct(period)) > WITHIN_PCT), default=1)


def last_verdict(case):
    return next_step("gpu", case.run(steered)).verdict


def draw_case(seed, noise=0.015, kind=MarketSimulation):
    """Every tenth site has more work than both sides can do. A third of the others have budgets."""
    random = np.random.default_rng([seed, 7])
    gpu_load, cpu_load = random.uniform(1.1, 1.3, 2) if seed % 10 == 9 else random.uniform(0.45, 0.9, 2)
    sides = {
        "gpu": _work(random, 128, (1, 2, 4, 8), gpu_load),
        CPU_POOL: _work(random, int(random.choice((8000, 16_000, 32_000))), (1, 8, 32, 128), cpu_load),
    }
    budgets = np.full(ACCOUNTS, 1.5 if seed % 3 == 2 else np.inf)
    market = Market(PERIOD_S, sides, {"gpu": RATE}, {"gpu": RATE}, budgets)
    behaviour = Behaviour(math.exp(random.uniform(math.log(0.3), math.log(3))), random.uniform(0, 0.5), noise)
    balancing = _balancing(kind(market, replace(behaviour, lag=0, noise=0), seed))
    return Case(kind(market, behaviour, seed), balancing, (balancing or RATE) * (4 if seed % 2 else 1 / 4))


def _work(random, capacity, sizes, load, count=3000):
    size, run_s = random.choice(sizes, count, p=(0.55, 0.2, 0.15, 0.1)).astype(float), random.lognormal(0, 0.8, count)
    run_s *= load * capacity * PERIOD_S / (size @ run_s)
    return Work(capacity, np.sort(random.uniform(0, PERIOD_S, count)), size, run_s, random.integers(0, ACCOUNTS, count))


def _balancing(quiet):
    low, high = math.log(RATE / 64), math.log(RATE * 64)
    for _ in range(12):
        middle = (low + high) / 2
        period = quiet.run(fixed, {"gpu": math.exp(middle)}, 2)[-1]
        low, high = (middle, high) if gap_pct(period) > 0 else (low, middle)
    return math.exp(middle) if abs(gap_pct(period)) < 2 and period.pool("gpu").duty_pct < FULL_PCT else None
