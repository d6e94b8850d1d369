"""Prices: how fast the loop settles on simulated sites, and how long billing takes.

usage: python bench/price.py [CASES]
"""

import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import polars as pl
from price_loop import (
    BY_PERIOD,
    PERIODS,
    WITHIN_PCT,
    Linear,
    MarketSimulation,
    draw_case,
    gap_pct,
    last_verdict,
    settled_at,
)
from run import SACCT_ROWS, seconds, spread, verdict
from sacct_log import write_sacct_log

from fallow.analysis.cluster.pools import with_pools
from fallow.api.inputs import read_history, scope_of
from fallow.ingest.inputs import Inputs
from fallow.pricing import bills
from fallow.slurm.billing import parse_weights
from fallow.slurm.site import Site

SETTLED_PCT = 90
# The target is for the first.
SITES = {
    "Noise 1.5%": (0.015, MarketSimulation),
    "Noise 3%": (0.03, MarketSimulation),
    "Linear demand": (0.015, Linear),
}


def fare(seed, site):
    """For each rule, when it settled and its last gap. Where no rate balances, what Fallow says instead."""
    case = draw_case(seed, *SITES[site])
    if not case.balancing:
        return last_verdict(case)
    return {name: (settled_at(periods), abs(gap_pct(periods[-1]))) for name, periods in case.compare().items()}


def bench_loop(count):
    print(f"Simulated: within {WITHIN_PCT} points in every period from the {BY_PERIOD}th to the {PERIODS}th.")
    shares = {}
    for site in SITES:
        with ProcessPoolExecutor() as pool:
            found = list(pool.map(fare, range(count), [site] * count))
        fared, said = [f for f in found if isinstance(f, dict)], Counter(f for f in found if isinstance(f, str))
        print(f"{site}: {len(fared)} sites have a balancing rate. The others are told {dict(said)}.")
        for name in fared[0]:
            at, gaps = zip(*(each[name] for each in fared), strict=True)
            shares[name, site] = 100 * statistics.fmean(period <= BY_PERIOD for period in at)
            print(
                f"  {name:<38}{shares[name, site]:5.1f}%, median period {statistics.median(at):g}, "
                f"mean last gap {statistics.fmean(gaps):.1f} points",
                flush=True,
            )
    met = shares["fallow price", next(iter(SITES))] >= SETTLED_PCT
    print(f"Target {SETTLED_PCT}%: {verdict(met)}")
    return met


def bill(scope):
    """Under two sets of weights, by account and by user."""
    texts = {"current": "CPU=1,Mem=0.25G,GRES/gpu=30", "proposed": "CPU=1,Mem=0.25G,GRES/gpu:a100=40,GRES/gpu:v100=15"}
    runs = bills.billed_runs(with_pools(scope.jobs, scope.cluster), scope, Site())
    names = runs["partition"].unique()
    tariffs = {side: dict.fromkeys(names, parse_weights(text)) for side, text in texts.items()}
    runs = bills.with_amounts(runs, tariffs.values())
    runs = runs.with_columns(bills.billable(tariff, "sum").floor().alias(side) for side, tariff in tariffs.items())
    assert runs.select(pl.len()).item() > 0.9 * SACCT_ROWS
    return bills.draw_bills(runs, scope, None)


def bench_billing():
    with tempfile.TemporaryDirectory() as folder:
        write_sacct_log(path := Path(folder) / "sacct.txt", SACCT_ROWS)
        scope = scope_of(inputs := Inputs.of(path), read_history(inputs))
        ratios = [seconds(lambda: bill(scope)) / seconds(lambda: read_history(inputs)) for _ in range(5)]
    met = statistics.median(ratios) <= 1
    print(f"Billing {SACCT_ROWS:,} jobs over reading them: {spread(ratios)}  target at most 1×: {verdict(met)}")
    return met


if __name__ == "__main__":
    sys.exit(not all([bench_loop(int(sys.argv[1]) if sys.argv[1:] else 200), bench_billing()]))
