"""A simulated site whose users choose between GPUs and CPUs, period after period. docs/price.md has its assumptions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fallow.analysis.cluster.pools import CPU_POOL, PoolUse
from fallow.model.steps import Floats
from fallow.pricing.steering import Period, next_step
from fallow.replay.textbook import replay_pool

Rule = Callable[[str, Sequence[Period]], float]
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
    """`lag` is the part of a price change that is not yet felt after a period. `noise` varies each pool's demand."""

    elasticity: float
    lag: float = 0.3
    noise: float = 0.015


def steered(name: str, periods: Sequence[Period]) -> float:
    return next_step(name, periods).next_rate or periods[-1].rates[name]


@dataclass(frozen=True)
class _Choosers:
    """Jobs that could use a GPU: today's GPU jobs, each with a twin that does without. A job takes a GPU while the
    price is under its `reservation_price`: its speed-up, less a reluctance that is set to reproduce today's choices.
    """

    work: Work
    speedup: Floats
    reservation_price: Floats
    falls_back: NDArray[np.bool_]


class MarketSimulation:
    def __init__(self, market: Market, behaviour: Behaviour, seed: int = 0) -> None:
        self.market, self.behaviour, self._random = market, behaviour, np.random.default_rng(seed)
        cpus = market.pools.get(CPU_POOL)
        cpu_s = float(cpus.size @ cpus.run_s) if cpus else 0
        gpus = {name: work for name, work in market.pools.items() if name != CPU_POOL}
        as_cpu_s = sum(float(work.size @ work.run_s) * market.speedups[name] for name, work in gpus.items())
        mobile = min(1, _MOST_MOBILE_CPU_WORK * cpu_s / as_cpu_s)
        self._choosers = {name: self._draw(name, work, mobile) for name, work in gpus.items()}
        self._fixed_cpu_share = 1 - mobile * as_cpu_s / cpu_s if cpu_s else 0
        self._budgets_su = np.full(len(market.budgets), np.inf)
        usual, spent = self._play(dict(market.rates), 0)
        self._budgets_su = np.where(spent > 0, market.budgets * spent.clip(min=1), np.inf)
        self._usual_waits = self._wait_terms(usual)

    def run(
        self, rule: Rule, rates: Mapping[str, float], periods: int, used_to: Mapping[str, float] | None = None
    ) -> list[Period]:
        """Simulate `periods` periods from `rates`. Users are used to those rates, unless `used_to` gives others."""
        history, waits = list[Period](), self._usual_waits
        felt = {name: np.log(rate) for name, rate in (used_to or rates).items()}
        for _ in range(periods):
            lag = self.behaviour.lag
            felt = {
                name: lag * felt[name] + (1 - lag) * (np.log(rate) + waits[name] - self._usual_waits[name])
                for name, rate in rates.items()
            }
            history.append(self._play(rates, self.behaviour.noise, felt)[0])
            rates, waits = {name: rule(name, history) for name in rates}, self._wait_terms(history[-1])
        return history

    def _draw(self, name: str, work: Work, mobile: float) -> _Choosers:
        random, count, middle = self._random, len(work.size), self.market.speedups[name]
        arrival_s = np.append(work.arrival_s, random.permutation(work.arrival_s))
        both = Work(work.capacity, arrival_s, np.tile(work.size, 2), np.tile(work.run_s, 2), np.tile(work.account, 2))
        # Half of them take a GPU today, so the logistic's slope there is twice the elasticity.
        margin = np.abs(random.logistic(0, 1 / (2 * self.behaviour.elasticity), count))
        speedup = middle * random.lognormal(-(_SPEEDUP_SPREAD**2) / 2, _SPEEDUP_SPREAD, 2 * count)
        reservation_price = np.log(self.market.rates[name]) + np.append(margin, -margin)
        return _Choosers(both, speedup, reservation_price, random.random(2 * count) < mobile)

    def _play(
        self, rates: Mapping[str, float], noise: float, felt: Mapping[str, float] | None = None
    ) -> tuple[Period, Floats]:
        """Simulate one period. Returns it, and what each account spent."""
        cpus, parts = self.market.pools.get(CPU_POOL), list[tuple[str, Floats]]()
        if cpus:
            parts.append((CPU_POOL, _table(cpus, cpus.size, cpus.run_s * self._fixed_cpu_share)))
        for name, choosers in self._choosers.items():
            work, takes_gpu = choosers.work, choosers.reservation_price >= (felt[name] if felt else np.log(rates[name]))
            parts.append((name, _table(work, work.size, work.run_s)[takes_gpu]))
            if cpus:
                wanted = work.size * choosers.speedup
                cores = wanted.round().clip(1, max(1, int(cpus.capacity * _WIDEST_CPU_JOB)))
                parts.append(
                    (CPU_POOL, _table(work, cores, work.run_s * wanted / cores)[~takes_gpu & choosers.falls_back])
                )
        names = list(self.market.pools)
        jobs = np.vstack([part for _, part in parts])
        pool = np.repeat([names.index(name) for name, _ in parts], [len(part) for _, part in parts])
        jobs[:, 2] *= self._random.lognormal(0, noise, len(names))[pool]
        order = np.lexsort((jobs[:, 0], jobs[:, 3]))
        jobs, pool = jobs[order], pool[order]
        account = jobs[:, 3].astype(np.int64)
        cost = jobs[:, 1] * jobs[:, 2] * np.array([rates.get(name, 1) for name in names])[pool]
        spent = np.bincount(account, cost, len(self.market.budgets))
        before = np.cumsum(cost) - cost - (np.cumsum(spent) - spent)[account]
        can_pay = before < self._budgets_su[account]
        pools = (self._replayed(name, jobs[(pool == nth) & can_pay]) for nth, name in enumerate(names))
        return Period(dict(rates), tuple(pools)), np.asarray(spent, np.float64)

    def _replayed(self, name: str, jobs: Floats) -> PoolUse:
        """Replay one pool's jobs. A job that has not started when the period ends is withdrawn."""
        capacity, period_s = self.market.pools[name].capacity, self.market.period_s
        arrival, size, run, _ = jobs[np.argsort(jobs[:, 0], kind="stable")].round().astype(np.int64).T
        start = replay_pool(arrival, size.clip(1, capacity), run, capacity)
        wait_s, percent = start.clip(max=period_s) - arrival, 100 / (capacity * period_s)
        duty_pct = min(100, float(size @ (run * (start < period_s))) * percent)
        mean_wait_s = float(wait_s.mean()) if len(wait_s) else 0
        return PoolUse(
            name, capacity, len(run), duty_pct, float(size @ run) * percent, float(size @ wait_s) * percent, mean_wait_s
        )

    def _wait_terms(self, period: Period) -> dict[str, float]:
        """What waiting adds to each GPU type's log price. Doubling the turnaround is like a 7% rise in price."""
        stretch = {
            pool.name: np.log1p((pool.mean_wait_s or 0) / self.market.pools[pool.name].run_s.mean())
            for pool in period.pools
        }
        return {name: _WAIT_WEIGHT * (stretch[name] - stretch.get(CPU_POOL, 0)) for name in self._choosers}


def _table(work: Work, size: Floats, run_s: Floats) -> Floats:
    return np.column_stack([work.arrival_s, size, run_s, work.account])
