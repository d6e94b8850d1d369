"""`fallow whatif` against a real Slurm, before and after the files that it writes. Needs root and `make slurm`.

usage: python bench/before_after.py [--seeds N...] [--at-once N]

Each workload runs once before and once after each change, for 11 minutes a time. Recordings are kept, so a stopped run
resumes.
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import polars as pl
from helpers import changed_site
from helpers.slurm_workload import run_workload
from helpers.support import HOUR, ROOT
from run import verdict

import fallow

FOLDER = ROOT / "build/recordings/before-after"
RELEASE, SEEDS, SPAN_S = "24.11", (201, 202, 203), 8 * HOUR
WAIT_POINTS, USE_POINTS = 10, 2


def recording(seed, name):
    return FOLDER / f"{seed}-{name}.zip"


def record(seed, name, folder=None):
    if not recording(seed, name).exists():
        with changed_site.site(RELEASE) as slurm:
            if folder:
                slurm.follow(folder)
            run_workload(slurm, changed_site.jobs(seed, SPAN_S, short_partition=name == "short"), recording(seed, name))


def predicted(seed):
    result = fallow.try_changes(recording(seed, "before"), proposals=changed_site.proposals(FOLDER))
    fallow.write_whatif(result, FOLDER / str(seed))
    return result


def real(seed, name):
    """The mean wait of all runs, and the share of the GPUs in use from the first job's arrival to the last one's."""
    runs = fallow.read_jobs(recording(seed, name)).with_columns(pl.col("submit", "start", "end").dt.epoch("s"))
    arrivals = runs.group_by("job_id").agg(pl.min("submit"))["submit"]
    begin, end = arrivals.min(), arrivals.max()
    held_s = runs.select((pl.col("end").clip(begin, end) - pl.col("start").clip(begin, end)).dot("gpus")).item()
    return runs["wait_s"].mean(), 100 * held_s / (end - begin) / (changed_site.GPUS + 4 * (name == "nodes"))


def compare(nth, results):
    name, errors = next(iter(results.values())).scenarios[nth].name, []
    for seed, result in results.items():
        (old_s, old_pct), (new_s, new_pct), found = real(seed, "before"), real(seed, name), result.scenarios[nth]
        waits = found.mean_wait_change_pct, 100 * (new_s / old_s - 1)
        uses = found.used_pct - result.baseline.used_pct, new_pct - old_pct
        errors.append((abs(waits[0] - waits[1]), abs(uses[0] - uses[1])))
        spread = "({:+.0f}% to {:+.0f}%)".format(*found.mean_wait_change_range_pct)
        figures = f"{old_s:>7.0f} s{waits[0]:>+10.0f}% {spread:<18}{waits[1]:>+6.0f}%{uses[0]:>+12.1f}{uses[1]:>+7.1f}"
        print(f"  {name:<6}{seed:>5}{figures}")
    wait, use = map(statistics.mean, zip(*errors, strict=True))
    met = wait <= WAIT_POINTS, use <= USE_POINTS
    print(f"  {name}: off by {wait:.1f} points in wait, {verdict(met[0])}; by {use:.1f} in use, {verdict(met[1])}")
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--at-once", type=int, default=4)
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.at_once, get_context("spawn")) as pool:
        list(pool.map(record, options.seeds, ["before"] * len(options.seeds)))
        results = {seed: predicted(seed) for seed in options.seeds}
        cases = [
            (seed, found.name, FOLDER / str(seed) / found.folder)
            for seed, result in results.items()
            for found in result.scenarios
        ]
        list(pool.map(record, *zip(*cases, strict=True)))
    print(f"Slurm {RELEASE}. Targets: within {WAIT_POINTS} points for the mean wait, and {USE_POINTS} for use.")
    print(f"  {'':<6}{'seed':>5}{'before':>9}{'predicted':>11}{'real':>26}{'use: model':>12}{'real':>7}")
    met = [compare(nth, results) for nth in range(len(changed_site.proposals(FOLDER)))]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
