"""The Slurm model and the generated files against a real Slurm, on a clock 60 times as fast. Needs root.

usage: python bench/real_slurm.py [model] [advice]     FALLOW_TEST_SLURM_ROOT chooses Slurm 24.11, as for the tests.
"""

import shutil
import statistics
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import polars as pl
from helpers.slurm_workload import MULTIFACTOR, OVERLAPPING, PROMPT, SPEED, clock, fast_slurm, run_workload, workload

import fallow

SETUPS = {"defaults": "", "multifactor": PROMPT + MULTIFACTOR, "overlap, cap": PROMPT + OVERLAPPING}
SEEDS = (1, 2, 3)
MEAN_PCT, MEDIAN_S, GAIN_POINTS = 5, 120, 10
REFRESH_S = 600
AT_ONCE = 3


def record(setup, seed, out):
    with fast_slurm(SETUPS[setup]) as slurm:
        if "cap" in setup:
            slurm("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerAccount=gres/gpu=12")
        return run_workload(slurm, workload(seed, urgent="overlap" in setup), out)


def recorded(collection):
    return fallow.read_jobs(collection).sort(pl.col("job_id").cast(int))


def modelled_waits(collection):
    schedule = fallow.simulate_policy(collection, policy="slurm").schedule.sort(pl.col("job_id").cast(int))
    return schedule["start"] - schedule["submit"]


def difference(real, other):
    return 100 * (other.mean() / real.mean() - 1), (other - real).abs().median()


def bench_model(folder):
    print(f"100 jobs a workload. Target: mean wait within {MEAN_PCT}%, and the median start within {MEDIAN_S} s.")
    print(f"  {'':<22}{'mean wait':>10}{'model':>20}{'Slurm again':>20}")
    cases = [(setup, seed) for setup in SETUPS for seed in SEEDS]
    met, errors = [], []
    with ProcessPoolExecutor(AT_ONCE, get_context("spawn")) as pool:
        runs = [
            [pool.submit(record, *case, folder / f"{nth}-{run}.zip") for run in range(2)]
            for nth, case in enumerate(cases)
        ]
        for (setup, seed), (first, second) in zip(cases, runs, strict=True):
            real = recorded(first.result())["wait_s"]
            model, again = (
                difference(real, modelled_waits(first.result())),
                difference(real, recorded(second.result())["wait_s"]),
            )
            errors.append((model[0], again[0]))
            within = abs(model[0]) <= MEAN_PCT and model[1] <= MEDIAN_S
            met += [setup] * within
            sides = "".join(f"{pct:>+12.1f}%{seconds:>5.0f} s" for pct, seconds in (model, again))
            print(
                f"  {f'{setup}, seed {seed}':<22}{real.mean():>8.0f} s{sides}  {'met' if within else 'MISSED'}",
                flush=True,
            )
    for name, side in zip(("model", "Slurm again"), zip(*errors, strict=True), strict=True):
        print(
            f"  {name}: off by {statistics.mean(map(abs, side)):.1f}% on average, "
            f"with a bias of {statistics.mean(side):+.1f}%"
        )
    return len(met) >= 3 and "multifactor" in met


def bench_advice(folder):
    jobs = workload(2, 600, load=0.95, mean_run_s=200, careless=True)
    with fast_slurm() as slurm:
        before = run_workload(slurm, jobs, folder / "before.zip")
        conf = shutil.copy(slurm.folder / "etc/slurm.conf", folder)
    result = fallow.recommend_changes(before, refresh_s=REFRESH_S, slurm=fallow.SlurmOptions((conf,)))
    best, advice = result.comparison.winner, folder / "advice"
    if result.configuration is None:
        print(f"  no change was recommended ({result.comparison.reason}): MISSED")
        return False
    fallow.write_recommendation(result, advice)
    for module in advice.glob("fallow.lua"):
        module.write_text(module.read_text().replace('mode = "log"', 'mode = "apply"'))
        # The table from the first run would hold the very jobs that are to be predicted.
        (advice / "fallow-table.tsv").write_text("fallow-table\t1\t9999999999\t0\t0\nend\t0\n")
    with fast_slurm(advice=advice) as slurm:
        done = threading.Event()
        cron = threading.Thread(target=refresh_table, args=(slurm, done))
        cron.start()
        try:
            after = run_workload(slurm, jobs, folder / "after.zip")
        finally:
            done.set()
            cron.join()
    old, new = (recorded(collection).tail(best.stats.jobs) for collection in (before, after))
    real = 100 * (new["wait_s"].mean() / old["wait_s"].mean() - 1)
    low, high = best.mean_wait_change_range_pct
    unharmed = (new["state"] == "COMPLETED").all() and new["time_limit_s"].equals(old["time_limit_s"])
    met = unharmed and (low <= real <= high or abs(real - best.mean_wait_change_pct) <= GAIN_POINTS)
    print(f"Slurm {result.comparison.model.slurm_version}, {len(jobs)} jobs, before and after: {best.name}")
    print(f"  predicted {best.mean_wait_change_pct:+.0f}% ({low:+.0f}% to {high:+.0f}%), real {real:+.0f}%", end="")
    print(f"; every job finished under its own limit: {unharmed}  {'met' if met else 'MISSED'}")
    return met


def refresh_table(slurm, done):
    while not done.wait(REFRESH_S / SPEED):
        try:
            fallow.predict_run_times(out=slurm.folder / "etc/fallow-table.tsv", now=clock(slurm))
        except fallow.InputError:
            continue  # No job has ended yet.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"model": bench_model, "advice": bench_advice}
        results = [parts[name](Path(scratch)) for name in sys.argv[1:] or parts]
    sys.exit(0 if all(results) else 1)
