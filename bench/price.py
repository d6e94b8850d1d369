"""Prices: how close the loop comes to the best fixed rates on simulated sites, and how long billing takes.

usage: python bench/price.py [SITES]
"""

import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
from price_loop import (
    AAIC,
    BY_PERIOD,
    PEGASUS,
    PERIODS,
    WITHIN_PCT,
    Linear,
    draw_case,
    fixed,
    gap_pct,
    late_gap_pct,
    ten_percent,
)
from run import LOGS, SACCT_ROWS, seconds, spread, verdict
from sacct_log import write_sacct_log

import fallow
from fallow.analysis.cluster.demand import monthly_variation_pct
from fallow.analysis.cluster.pools import with_pools
from fallow.api.inputs import read_history, scope_of
from fallow.ingest.inputs import Inputs
from fallow.model.jobs.table import ARRIVAL
from fallow.pricing import bills
from fallow.pricing.market import steered
from fallow.slurm.billing import parse_weights
from fallow.slurm.site import Site

TARGET_PCT = 90
PUBLIC = {"Pegasus": ("pegasus-2019-2020.csv.gz", "cpus"), "AAIC": ("aaicwl-2018Q?.csv.gz", "gpus")}
# The target is for the first, and the others get half as many sites.
SITES = {
    "As Pegasus": {"noise": PEGASUS},
    "As AAIC": {"noise": AAIC},
    "As Pegasus, linear demand": {"noise": PEGASUS, "kind": Linear},
    "3% noise, one type": {"noise": 0.03, "types": 1},
}


def bench_variation():
    for name, (pattern, size) in PUBLIC.items():
        if paths := sorted(LOGS.glob(pattern)):
            jobs = fallow.read_jobs(paths).with_columns(size=size)
            span = jobs.select(first=ARRIVAL.min(), last=ARRIVAL.max()).row(0)
            print(f"{name}: a month's work varies by {monthly_variation_pct(jobs, [span]):.0f}%")


def fare(seed, site):
    """For each rule, its mean and its widest gap in the scored periods."""
    case, random = draw_case(seed, **SITES[site]), np.random.default_rng([seed, 9])
    near = {name: rate * random.lognormal(0, 0.1) for name, rate in case.best.items()}
    runs = {
        "the best fixed rates": case.run(fixed, case.best),
        "fallow price": case.run(steered),
        "±10% a period": case.run(ten_percent),
        "fallow price, from the best rates": case.run(steered, case.best),
        "fixed rates 10% off the best": case.run(fixed, near),
    }
    return [(name, late_gap_pct(run), max(map(gap_pct, run[BY_PERIOD - 1 :]))) for name, run in runs.items()]


def bench_loop(count):
    print(f"Simulated: the gap between the fullest and the emptiest pool, in periods {BY_PERIOD} to {PERIODS}.")
    shares = {}
    for nth, site in enumerate(SITES):
        seeds = range(count // 2 if nth else count)
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            by_rule = list(zip(*pool.map(fare, seeds, [site] * len(seeds)), strict=True))
        print(f"{site}, {len(seeds)} sites")
        best = np.array([mean for _, mean, _ in by_rule[0]])
        for found in by_rule:
            (name, *_), means, widest = zip(*found, strict=True)
            shares[name, site] = 100 * np.mean(means - best <= WITHIN_PCT)
            print(
                f"  {name:<36}mean gap {np.mean(means):4.1f}; within {WITHIN_PCT} points of the best on "
                f"{shares[name, site]:3.0f}%; always under that on {np.mean(np.array(widest) <= WITHIN_PCT):.0%}",
                flush=True,
            )
    met = shares["fallow price", next(iter(SITES))] >= TARGET_PCT
    print(f"Target {TARGET_PCT}%: {verdict(met)}")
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
    bench_variation()
    sys.exit(not all([bench_loop(int(sys.argv[1]) if sys.argv[1:] else 200), bench_billing()]))
