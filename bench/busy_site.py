"""The Slurm model against real Slurm on a site that uses all of its rules at once. Needs root and `make slurm`.

usage: python bench/busy_site.py [--seeds N...] [--at-once N] [--record-only]

Each workload runs twice on each release, for 14 minutes a time. Recordings are kept, so a stopped run resumes.
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from helpers import busy_site
from helpers.support import ROOT
from run import verdict

import fallow

FOLDER = ROOT / "build/recordings"
RELEASES = ("24.11", "26.05")
# Seeds 1, 2 and 101 to 106 were used to develop the model.
SEEDS = (107, 108, 109, 110, 111)
MEAN_PCT, SELF_FACTOR, PREEMPTIONS_PCT = 10, 1.5, 20


def sources(release, seed, run):
    return [FOLDER / f"{release}-{seed}-{run}-{part}.zip" for part in ("before", "after")]


def record(release, seed, run):
    if not sources(release, seed, run)[-1].exists():
        busy_site.record(release, seed, *sources(release, seed, run))


def figures(release, seed, run):
    """The real and the replayed mean wait, and the real and the replayed number of preemptions."""
    result = fallow.simulate_policy(sources(release, seed, run), policy="slurm")
    preempted = result.preemptions
    return result.recorded_mean_wait_s, result.stats.mean_wait_s, preempted.recorded_runs, preempted.runs


def compare(release, seeds):
    print(f"Slurm {release}{'mean wait':>12}{'model':>8}{'again':>8}{'preemptions':>14}{'model':>8}{'again':>8}")
    rows = []
    for seed in seeds:
        runs = [figures(release, seed, run) for run in range(2)]
        for (real_s, model_s, real, model), (again_s, _, again, _) in (runs, runs[::-1]):
            pairs = (model_s, real_s), (again_s, real_s), (model, real), (again, real)
            rows.append([100 * (other / own - 1) for other, own in pairs])
            waits, counts = ("".join(f"{pct:>+7.0f}%" for pct in part) for part in (rows[-1][:2], rows[-1][2:]))
            print(f"  seed {seed:<4}{real_s:>10.0f} s{waits}{real:>14}{counts}", flush=True)
    wait, own_wait, count, own_count = (statistics.mean(map(abs, column)) for column in zip(*rows, strict=True))
    bias, _, count_bias, _ = map(statistics.mean, zip(*rows, strict=True))
    met = wait <= max(MEAN_PCT, SELF_FACTOR * own_wait), count <= PREEMPTIONS_PCT
    print(f"  mean wait: off by {wait:.1f}% (bias {bias:+.1f}%), Slurm itself by {own_wait:.1f}%  {verdict(met[0])}")
    print(f"  preemptions: off by {count:.1f}% (bias {count_bias:+.1f}%), Slurm by {own_count:.1f}%  {verdict(met[1])}")
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--record-only", action="store_true")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    cases = [(release, seed, run) for run in range(2) for seed in options.seeds for release in RELEASES]
    with ProcessPoolExecutor(options.at_once, get_context("spawn")) as pool:
        list(pool.map(record, *zip(*cases, strict=True)))
    met = [] if options.record_only else [compare(release, options.seeds) for release in RELEASES]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
