"""Forecasting the next price steps, by simulation on a site's own jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL, PoolUse
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import ARRIVAL
from fallow.model.units import DAY
from fallow.pricing.market import Behaviour, Market, MarketSimulation, Work, steered
from fallow.pricing.options import Bounds

ELASTICITIES, PERIODS = (0.3, 1.0, 3.0), 10
ASSUMED_BUDGET = 1.5
# Users who all fled last period's queue at once would only swap it for another, period after period.
_WAIT_LAG = 0.85
_MOST_JOBS, _SHORTEST_S, _LONGEST_S = 50_000, 3 * DAY, 90 * DAY
c = pl.col


@dataclass(frozen=True)
class Forecast:
    """`periods` has a row for each `elasticity`, `period` and `side`."""

    basis: str
    elasticities: tuple[float, ...]
    lag: float
    period_s: int
    periods: pl.DataFrame


def forecast_steps(
    runs: pl.DataFrame,
    scope: Scope,
    pools: Sequence[PoolUse],
    today: Mapping[str, float],
    proposed: Mapping[str, float],
    speedups: Mapping[str, float],
    budgets: Mapping[str, float],
    bounds: Mapping[str, Bounds],
) -> Forecast | None:
    """Simulate the coming periods, each with the log's latest jobs. None unless two pools have work, or if GPUs are
    free today: nothing then says what they are worth to their users.
    """
    assert scope.period
    end = scope.period[1]
    jobs = runs.select("account", "submit", "eligible", "run_s", "size", "side").filter(
        c("size") > 0, c("run_s") > 0, c("side").is_not_null(), end > ARRIVAL
    )
    arrivals = jobs.select(ARRIVAL.sort().tail(_MOST_JOBS)).to_series()
    begin = max(scope.covers[-1][0], end - _LONGEST_S, arrivals[0] if len(arrivals) == _MOST_JOBS else 0)
    jobs = jobs.filter(begin <= ARRIVAL).with_columns(nth=c("account").fill_null("").rank("dense").cast(pl.Int64) - 1)
    works = {pool.name: _work(jobs.filter(side=pool.name), pool, begin, end - begin) for pool in pools}
    found = {name: work for name, work in works.items() if work and (name == CPU_POOL or name in proposed)}
    gpus = [name for name in found if name != CPU_POOL]
    if len(found) < 2 or end - begin < _SHORTEST_S or not all(today.get(name) for name in gpus):
        return None
    rates = {name: today[name] for name in gpus}
    slack = np.full(jobs["nth"].n_unique(), ASSUMED_BUDGET)
    for account, nth in jobs.select("account", "nth").unique().rows():
        slack[nth] = budgets.get(account, ASSUMED_BUDGET)
    market = Market(end - begin, found, rates, {name: speedups.get(name, rates[name]) for name in gpus}, slack)
    rows, first = [], {name: proposed[name] for name in gpus}
    rule = partial(steered, bounds={name: bounds[name] for name in gpus})
    for elasticity in ELASTICITIES:
        periods = MarketSimulation(market, Behaviour(elasticity, wait_lag=_WAIT_LAG)).run(rule, first, PERIODS, rates)
        rows += [
            (elasticity, nth, pool.name, period.rates.get(pool.name), pool.duty_pct, pool.mean_wait_s)
            for nth, period in enumerate(periods, 1)
            for pool in period.pools
        ]
    names = ("elasticity", "period", "side", "su_per_gpu_hour", "duty_pct", "mean_wait_s")
    table = pl.DataFrame(rows, names, orient="row", infer_schema_length=None)
    return Forecast("assumed", ELASTICITIES, Behaviour(1).lag, end - begin, table)


def _work(jobs: pl.DataFrame, pool: PoolUse, begin: int, period_s: int) -> Work | None:
    """One pool's work, with run times scaled so that it fills the measured share of the hours that were up."""
    if jobs.is_empty() or not pool.offered_pct:
        return None
    arrival_s, size, run_s = jobs.select(ARRIVAL - begin, c("size").ceil(), "run_s").cast(pl.Float64).to_numpy().T
    scale = pool.offered_pct / 100 * pool.capacity * period_s / (size @ run_s)
    return Work(pool.capacity, arrival_s, size, run_s * scale, jobs["nth"].to_numpy(), pool.variation_pct)
