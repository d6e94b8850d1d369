"""Seeded sites for the price loop, and how a rule fares on one."""

import math
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

import numpy as np

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.pricing.market import Behaviour, Market, MarketSimulation, Work
from fallow.pricing.options import Bounds

PERIOD_S, ACCOUNTS = 30 * 86400, 20
# Each type's GPUs and speed-up.
TYPES = {"old": (128, 40.0), "new": (64, 80.0)}
WITHIN_PCT, BY_PERIOD, PERIODS = 5, 8, 12
# How much a month's work varies, as bench/price.py measures it.
PEGASUS, AAIC = 0.24, 0.59


def fixed(periods):
    return periods[-1].rates


def ten_percent(periods):
    last = periods[-1]
    gaps = {name: last.pool(name).duty_pct - last.pool(CPU_POOL).duty_pct for name in last.rates}
    return {name: last.rates[name] * (1 if abs(gap) <= 2 else 1.1 if gap > 0 else 0.9) for name, gap in gaps.items()}


class Linear(MarketSimulation):
    """Demand that falls in a straight line to nothing."""

    def _margins(self, count, elasticity):
        return self._random.uniform(0, 1 / elasticity, count)


@dataclass(frozen=True)
class Case:
    """`best` are the fixed rates with the smallest expected gap."""

    simulation: MarketSimulation
    best: dict[str, float]
    start: dict[str, float]

    def run(self, rule, start=None):
        return self.simulation.run(rule, start or self.start, PERIODS)


def gap_pct(period):
    return np.ptp([pool.duty_pct for pool in period.pools])


def late_gap_pct(periods):
    return fmean(map(gap_pct, periods[BY_PERIOD - 1 :]))


def excess_pct(case, rule):
    """How much wider the rule leaves the gap than the best fixed rates do, on the same demand."""
    return late_gap_pct(case.run(rule)) - late_gap_pct(case.run(fixed, case.best))


def draw_case(seed, noise=PEGASUS, kind=MarketSimulation, types=2):
    """Every tenth site has more work than it can do. A third have budgets. Each rate starts 4 times off."""
    random, chosen = np.random.default_rng([seed, 7]), dict(list(TYPES.items())[:types])
    least, most = (1.1, 1.3) if seed % 10 == 9 else (0.45, 0.9)
    pools = {name: _work(random, gpus, (1, 2, 4, 8), random.uniform(least, most)) for name, (gpus, _) in chosen.items()}
    cpus = int(random.choice((8000, 16_000, 32_000)))
    pools[CPU_POOL] = _work(random, cpus, (1, 8, 32, 128), random.uniform(least, most))
    pools = _with_estimates(pools, noise, seed)
    speedups = {name: speedup for name, (_, speedup) in chosen.items()}
    market = Market(PERIOD_S, pools, speedups, speedups, np.full(ACCOUNTS, 1.5 if seed % 3 == 2 else np.inf))
    behaviour = Behaviour(math.exp(random.uniform(math.log(0.3), math.log(3))), random.uniform(0, 0.5), noise)
    quiet = kind(market, replace(behaviour, noise=0), seed)
    best = _best_rates(quiet, kind(market, behaviour, seed + 10**6).demand(500), speedups, 0.4)
    start = {name: Bounds().clamped(rate * random.choice((4, 1 / 4))) for name, rate in best.items()}
    return Case(kind(market, behaviour, seed), best, start)


def _with_estimates(pools, noise, seed):
    """A log shows the step how much demand varies, and is as wrong about it as on the public logs."""
    random = np.random.default_rng([seed, 8])
    return {name: replace(work, variation_pct=100 * noise * random.lognormal(0, 0.5)) for name, work in pools.items()}


def _work(random, capacity, sizes, load, count=3000):
    size, run_s = random.choice(sizes, count, p=(0.55, 0.2, 0.15, 0.1)).astype(float), random.lognormal(0, 0.8, count)
    run_s *= load * capacity * PERIOD_S / (size @ run_s)
    return Work(capacity, np.sort(random.uniform(0, PERIOD_S, count)), size, run_s, random.integers(0, ACCOUNTS, count))


def _best_rates(quiet, demand, rates, step):
    """A pattern search for the smallest mean gap over these rows of factors on the pools' work."""
    known = {}

    def gap(rates):
        if (key := tuple(round(math.log(rate), 4) for rate in rates.values())) not in known:
            # Three periods, because users who flee one queue can start another, and then flee back.
            offered = np.array([[pool.offered_pct for pool in period.pools] for period in quiet.run(fixed, rates, 3)])
            known[key] = np.ptp((offered[:, None] * demand).clip(max=100), axis=2).mean()
        return known[key]

    while step > 0.02:
        moves = product((0, -step, step), repeat=len(rates))
        near = [
            {name: Bounds().clamped(rates[name] * math.exp(by)) for name, by in zip(rates, move, strict=True)}
            for move in moves
        ]
        found = min(near, key=gap)
        rates, step = (found, step) if gap(found) < gap(rates) else (rates, step / 2)
    return rates
