"""Seeded sites for the price loop, and how a rule fares on one."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fallow.pricing.market import Behaviour, Market, Simulation, Work, steered
from fallow.pricing.sides import CPU_SIDE
from fallow.pricing.steering import next_step

PERIOD_S, RATE, ACCOUNTS = 30 * 86400, 40.0, 20
WITHIN_PCT, BY_PERIOD, PERIODS, FULL_PCT = 5, 8, 12, 85


def ten_percent(name, periods):
    gap = gap_pct(periods[-1])
    return periods[-1].rates[name] * (1 if abs(gap) <= 2 else 1.1 if gap > 0 else 0.9)


RULES = {"fallow price": steered, "±10%": ten_percent, "the speed-up": lambda name, periods: periods[-1].rates[name]}


@dataclass(frozen=True)
class Case:
    """`balancing` is the rate that evens the duty cycles without noise, if one does so short of filling both."""

    simulation: Simulation
    balancing: float | None
    start: float

    def run(self, rule, start=None):
        return self.simulation.run(rule, {"gpu": start or self.start}, PERIODS)


def gap_pct(period):
    return period.side("gpu").duty_pct - period.side(CPU_SIDE).duty_pct


def settled_at(periods):
    """The first period from which the measured gap stays small to the end, counted from 1."""
    return max((nth + 2 for nth, period in enumerate(periods) if abs(gap_pct(period)) > WITHIN_PCT), default=1)


def last_verdict(periods):
    return next_step("gpu", periods).verdict


def draw_case(seed, noise=0.015):
    """Every tenth site has more work than both sides can do. A third of the others have budgets."""
    random = np.random.default_rng([seed, 7])
    load = random.uniform(1.1, 1.3) if seed % 10 == 9 else random.uniform(0.55, 0.8)
    sides = {
        "gpu": _work(random, 128, (1, 2, 4, 8), load),
        CPU_SIDE: _work(random, int(random.choice((8000, 16_000, 32_000))), (1, 8, 32, 128), load),
    }
    budgets = np.full(ACCOUNTS, 1.5 if seed % 3 == 2 else np.inf)
    market = Market(PERIOD_S, sides, {"gpu": RATE}, {"gpu": RATE}, budgets)
    behaviour = Behaviour(math.exp(random.uniform(math.log(0.3), math.log(3))), random.uniform(0, 0.5), noise)
    balancing = _balancing(Simulation(market, replace(behaviour, lag=0, noise=0), seed))
    return Case(Simulation(market, behaviour, seed), balancing, (balancing or RATE) * (4 if seed % 2 else 1 / 4))


def _work(random, capacity, sizes, load, count=3000):
    size, run_s = random.choice(sizes, count, p=(0.55, 0.2, 0.15, 0.1)).astype(float), random.lognormal(0, 0.8, count)
    run_s *= load * capacity * PERIOD_S / (size @ run_s)
    return Work(capacity, np.sort(random.uniform(0, PERIOD_S, count)), size, run_s, random.integers(0, ACCOUNTS, count))


def _balancing(quiet):
    low, high = math.log(RATE / 64), math.log(RATE * 64)
    for _ in range(12):
        middle = (low + high) / 2
        period = quiet.run(RULES["the speed-up"], {"gpu": math.exp(middle)}, 2)[-1]
        low, high = (middle, high) if gap_pct(period) > 0 else (low, middle)
    return math.exp(middle) if abs(gap_pct(period)) < 2 and period.side("gpu").duty_pct < FULL_PCT else None
