"""A simulated site whose users choose between CPUs and types of GPU. docs/price.md has its assumptions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fallow.analysis.cluster.pools import CPU_POOL, PoolUse
from fallow.model.steps import Floats
from fallow.pricing.options import Bounds
from fallow.pricing.steering import Period, next_steps
from fallow.replay.textbook import replay_pool

Rule = Callable[[Sequence[Period]], Mapping[str, float]]
MOVABLE_SHARE, _MOST_SLOWDOWN = 0.5, 3
_WAIT_WEIGHT, _SPEEDUP_SPREAD = 0.1, 0.5
_MOST_MOBILE_CPU_WORK, _WIDEST_CPU_JOB = 0.5, 1 / 16


@dataclass(frozen=True)
class Work:
    """One period's jobs in one pool, at today's prices. Accounts are numbered from 0."""

    capacity: int
    arrival_s: Floats
    size: Floats
    run_s: Floats
    account: NDArray[np.int64]
    variation_pct: float | None = None


@dataclass(frozen=True)
class Market:
    """`budgets` are for each account, as multiples of what it spends today."""

    period_s: int
    pools: Mapping[str, Work]
    rates: Mapping[str, float]
    speedups: Mapping[str, float]
    budgets: Floats


@dataclass(frozen=True)
class Behaviour:
    """`lag` is the part of a price change that is not yet felt after a period, and `wait_lag` a further one for a
    change in the queues. `noise` varies each pool's demand.
    """

    elasticity: float
    lag: float = 0.3
    noise: float = 0
    wait_lag: float = 0


def steered(periods: Sequence[Period], bounds: Mapping[str, Bounds] | None = None) -> dict[str, float]:
    rates = periods[-1].rates
    steps = next_steps(periods, bounds or dict.fromkeys(rates, Bounds()))
    return {name: steps[name].next_rate or rate for name, rate in rates.items()}


@dataclass(frozen=True)
class _Choosers:
    """Jobs that could use a GPU: one type's jobs of today, each with a twin that does without.

    A job has a log `reservation_price` for each type. It takes the type whose price is furthest under that, if any is.
    """

    work: Work
    speedup: Floats
    reservation_price: Floats
    falls_back: NDArray[np.bool_]


class MarketSimulation:
    def __init__(self, market: Market, behaviour: Behaviour, seed: int = 0) -> None:
        self.market, self.behaviour, self._random = market, behaviour, np.random.default_rng(seed)
        self._seed, cpus = seed, market.pools.get(CPU_POOL)
        cpu_s = float(cpus.size @ cpus.run_s) if cpus else 0
        gpus = {name: work for name, work in market.pools.items() if name != CPU_POOL}
        as_cpu_s = sum(float(work.size @ work.run_s) * market.speedups[name] for name, work in gpus.items())
        mobile = min(1, _MOST_MOBILE_CPU_WORK * cpu_s / as_cpu_s)
        self._choosers = {name: self._draw(name, work, mobile) for name, work in gpus.items()}
        self._fixed_cpu_share = 1 - mobile * as_cpu_s / cpu_s if cpu_s else 0
        self._budgets_su = np.full(len(market.budgets), np.inf)
        usual, spent = self._play(dict(market.rates), np.ones(len(market.pools)))
        self._budgets_su = np.where(spent > 0, market.budgets * spent.clip(min=1), np.inf)
        self._usual_waits = self._wait_terms(usual)

    def run(
        self, rule: Rule, rates: Mapping[str, float], periods: int, used_to: Mapping[str, float] | None = None
    ) -> list[Period]:
        """Simulate `periods` periods from `rates`. Users are used to those rates, unless `used_to` gives others."""
        history, waits = list[Period](), self._usual_waits
        felt = {name: np.log(rate) for name, rate in (used_to or rates).items()}
        for demand in self.demand(periods):
            lag = self.behaviour.lag
            felt = {
                name: lag * felt[name] + (1 - lag) * (np.log(rate) + waits[name] - self._usual_waits[name])
                for name, rate in rates.items()
            }
            history.append(self._play(rates, demand, felt)[0])
            rates, seen, kept = rule(history), self._wait_terms(history[-1]), self.behaviour.wait_lag
            waits = {name: kept * waits[name] + (1 - kept) * seen[name] for name in waits}
        return history

    def demand(self, periods: int) -> Floats:
        """The factor on each pool's work in each period. It is the same under every rule."""
        spread = np.sqrt(np.log1p(self.behaviour.noise**2))
        return np.random.default_rng([self._seed, 1]).lognormal(
            -(spread**2) / 2, spread, (periods, len(self.market.pools))
        )

    def _margins(self, count: int, elasticity: float) -> Floats:
        """How far log prices must move before each job changes its choice. At first, a share `elasticity` does."""
        return np.abs(self._random.logistic(0, 1 / (2 * elasticity), count))

    def _draw(self, name: str, work: Work, mobile: float) -> _Choosers:
        random, count, middle = self._random, len(work.size), self.market.speedups[name]
        arrival_s = np.append(work.arrival_s, random.permutation(work.arrival_s))
        both = Work(work.capacity, arrival_s, np.tile(work.size, 2), np.tile(work.run_s, 2), np.tile(work.account, 2))
        speedup = middle * random.lognormal(-(_SPEEDUP_SPREAD**2) / 2, _SPEEDUP_SPREAD, 2 * count)
        elasticity, is_movable = self.behaviour.elasticity, random.random(count) < MOVABLE_SHARE
        margin, prices = self._margins(count, elasticity), []
        for other, rate in self.market.rates.items():
            reluctance = np.where(is_movable, self._margins(count, elasticity / MOVABLE_SHARE), np.inf)
            own = np.append(margin, -margin) if other == name else np.append(margin - reluctance, [-np.inf] * count)
            prices.append(np.log(rate) + own)
        return _Choosers(both, speedup, np.column_stack(prices), random.random(2 * count) < mobile)

    def _play(
        self, rates: Mapping[str, float], demand: Floats, felt: Mapping[str, float] | None = None
    ) -> tuple[Period, Floats]:
        """Simulate one period. Returns it, and what each account spent."""
        cpus, parts = self.market.pools.get(CPU_POOL), list[tuple[str, Floats]]()
        if cpus:
            parts.append((CPU_POOL, _table(cpus, cpus.size, cpus.run_s * self._fixed_cpu_share)))
        types, today = list(self.market.rates), self.market.rates
        prices = np.array([felt[name] if felt else np.log(rates[name]) for name in types])
        for name, choosers in self._choosers.items():
            work, surplus = choosers.work, choosers.reservation_price - prices
            takes_gpu, choice = surplus.max(axis=1) >= 0, surplus.argmax(axis=1)
            for nth, other in enumerate(types):
                # The jobs that move first are those that cost about the same on both types today.
                run_s = work.run_s * np.clip(today[name] / today[other], 1 / _MOST_SLOWDOWN, _MOST_SLOWDOWN)
                parts.append((other, _table(work, work.size, run_s)[takes_gpu & (choice == nth)]))
            if cpus:
                wanted = work.size * choosers.speedup
                cores = wanted.round().clip(1, max(1, int(cpus.capacity * _WIDEST_CPU_JOB)))
                parts.append(
                    (CPU_POOL, _table(work, cores, work.run_s * wanted / cores)[~takes_gpu & choosers.falls_back])
                )
        names = list(self.market.pools)
        jobs = np.vstack([part for _, part in parts])
        pool = np.repeat([names.index(name) for name, _ in parts], [len(part) for _, part in parts])
        jobs[:, 2] *= demand[pool]
        order = np.lexsort((jobs[:, 0], jobs[:, 3]))
        jobs, pool = jobs[order], pool[order]
        account = jobs[:, 3].astype(np.int64)
        cost = jobs[:, 1] * jobs[:, 2] * np.array([rates.get(name, 1) for name in names])[pool]
        spent = np.bincount(account, cost, len(self.market.budgets))
        before = np.cumsum(cost) - cost - (np.cumsum(spent) - spent)[account]
        can_pay = before < self._budgets_su[account]
        pools = (self._replayed(name, jobs[(pool == nth) & can_pay]) for nth, name in enumerate(names))
        return Period(dict(rates), tuple(pools), self.market.period_s), np.asarray(spent, np.float64)

    def _replayed(self, name: str, jobs: Floats) -> PoolUse:
        """Replay one pool's jobs. A job that has not started when the period ends is withdrawn."""
        capacity, period_s = self.market.pools[name].capacity, self.market.period_s
        arrival, size, run, _ = jobs[np.argsort(jobs[:, 0], kind="stable")].round().astype(np.int64).T
        start = replay_pool(arrival, size.clip(1, capacity), run, capacity)
        wait_s, percent = start.clip(max=period_s) - arrival, 100 / (capacity * period_s)
        duty_pct = min(100, float(size @ (run * (start < period_s))) * percent)
        mean_wait_s = float(wait_s.mean()) if len(wait_s) else 0
        shares = duty_pct, float(size @ run) * percent, float(size @ wait_s) * percent
        return PoolUse(name, capacity, len(run), *shares, mean_wait_s, self.market.pools[name].variation_pct)

    def _wait_terms(self, period: Period) -> dict[str, float]:
        """What waiting adds to each GPU type's log price. Doubling the turnaround is like a 7% rise in price."""
        stretch = {
            pool.name: np.log1p((pool.mean_wait_s or 0) / self.market.pools[pool.name].run_s.mean())
            for pool in period.pools
        }
        return {name: _WAIT_WEIGHT * (stretch[name] - stretch.get(CPU_POOL, 0)) for name in self._choosers}


def _table(work: Work, size: Floats, run_s: Floats) -> Floats:
    return np.column_stack([work.arrival_s, size, run_s, work.account])
