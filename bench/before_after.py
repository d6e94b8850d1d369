"""`fallow whatif` against a real Slurm, before and after the files that it writes. Needs root and `make slurm`.

usage: python bench/before_after.py [--seeds N...] [--at-once N]

Each workload runs twice before and twice after each change, for 11 minutes a time. Recordings are kept, so a stopped
run resumes.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import polars as pl
from helpers import changed_site
from helpers.slurm_workload import run_workload
from helpers.support import HOUR, ROOT
from run import verdict

import fallow

FOLDER = ROOT / "build/recordings/before-after"
RELEASE, SEEDS, SPAN_S = "24.11", (201, 202, 203), 8 * HOUR
RUNS, WAIT_POINTS, USE_POINTS = (0, 1), 10, 2


def recording(seed, name, run=0):
    return FOLDER / f"{seed}-{name}{'-again' * run}.zip"


def record(seed, name, run, folder=None):
    if not (out := recording(seed, name, run)).exists():
        with changed_site.site(RELEASE) as slurm:
            if folder:
                slurm.follow(folder)
            run_workload(slurm, changed_site.jobs(seed, SPAN_S, short_partition=name == "short"), out)


def predicted(seed):
    result = fallow.try_changes(recording(seed, "before"), proposals=changed_site.proposals(FOLDER))
    fallow.write_whatif(result, FOLDER / str(seed))
    return result


def real(seed, name, run):
    """The mean wait of all runs, and the share of the GPUs in use from the first job's arrival to the last one's."""
    runs = fallow.read_jobs(recording(seed, name, run)).with_columns(pl.col("submit", "start", "end").dt.epoch("s"))
    arrivals = runs.group_by("job_id").agg(pl.min("submit"))["submit"]
    begin, end = arrivals.min(), arrivals.max()
    held_s = runs.select((pl.col("end").clip(begin, end) - pl.col("start").clip(begin, end)).dot("gpus")).item()
    return runs["wait_s"].mean(), 100 * held_s / (end - begin) / (changed_site.GPUS + 4 * (name == "nodes"))


def compare(nth, results):
    name, errors = next(iter(results.values())).scenarios[nth].name, []
    for seed, result in results.items():
        found = result.scenarios[nth]
        old, new = (np.array([real(seed, own, run) for run in RUNS]) for own in ("before", name))
        wait, each = 100 * (new[:, 0].mean() / old[:, 0].mean() - 1), 100 * (new[:, 0] / old[:, 0] - 1)
        uses = found.used_pct - result.baseline.used_pct, (new - old)[:, 1].mean()
        errors.append(np.abs([found.mean_wait_change_pct - wait, uses[0] - uses[1], each[0] - each[1]]))
        model = "{:+.0f}% ({:+.0f}% to {:+.0f}%)".format(found.mean_wait_change_pct, *found.mean_wait_change_range_pct)
        slurm = "{:+.0f}% ({:+.0f}%, {:+.0f}%)".format(wait, *each)
        print(f"  {name:<6}{seed:>5}{old[:, 0].mean():>7.0f} s{model:>26}{slurm:>24}{uses[0]:>+12.1f}{uses[1]:>+7.1f}")
    wait, use, itself = np.mean(errors, axis=0)
    met = wait <= WAIT_POINTS, use <= USE_POINTS
    print(f"  {name}: wait off by {wait:.1f} points, {verdict(met[0])} (Slurm from itself {itself:.1f})", end="")
    print(f"; use by {use:.1f}, {verdict(met[1])}")
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--at-once", type=int, default=4)
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.at_once, get_context("spawn")) as pool:
        list(pool.map(record, options.seeds, repeat("before"), repeat(0)))
        results = {seed: predicted(seed) for seed in options.seeds}
        cases = [(seed, "before", 1, None) for seed in results] + [
            (seed, found.name, run, FOLDER / str(seed) / found.folder)
            for run in RUNS
            for seed, result in results.items()
            for found in result.scenarios
        ]
        list(pool.map(record, *zip(*cases, strict=True)))
    print(f"Slurm {RELEASE}. Targets: within {WAIT_POINTS} points for the mean wait, and {USE_POINTS} for use.")
    print(f"{'seed':>13}{'before':>9}{'predicted (range)':>26}{'real (each pair)':>24}{'use: model':>12}   real")
    met = [compare(nth, results) for nth in range(len(changed_site.proposals(FOLDER)))]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
