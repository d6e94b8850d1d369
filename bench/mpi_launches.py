"""MPI: how much of the waiting guests get in whole launches, at what slowdown, and whether Fallow's bound holds.

usage: python bench/mpi_launches.py [--minife PATH] [--seconds S] [--pairs N] [HOST...]

PATH is a miniFE.x built with Open MPI. The hosts are in TARGETS. Each is launched as its MPI does by default, unless
its name says otherwise, with Fallow's default settings. A target is judged by the mean over the pairs.
"""

import argparse
import json
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from mpi_rig import RANKS, SOURCES, Estimate, Rig
from run import verdict

# The least that is reclaimed, and the most slowdown, in percent.
TARGETS = {
    "openmpi-20ms": (90, 2),
    "mpich-20ms": (90, 2),
    "openmpi-1ms": (85, 3),
    "mpich-1ms": (85, 3),
    "openmpi-1ms-unbound": (85, 3),
    "minife": (90, 2),
    "lammps": (80, 2),
}
BOUND_PCT, ALONE_S = 5, 0.5
# Student's 97.5% quantiles, from one degree of freedom on.
STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20)
# Times the launcher, from its start to its exit.
TIMED = ("bash", "-c", 'from=$EPOCHREALTIME; "$@" >/dev/null && echo $from $EPOCHREALTIME', "timed", "timeout", "900")
c = pl.col


def mean_of(values):
    quantile = STUDENT[min(len(values) - 2, len(STUDENT) - 1)]
    mean, margin = values.mean(), quantile * values.std() / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def seconds_in(printed):
    start, end = map(float, printed.replace(",", ".").split())
    return end - start


class Launches:
    def __init__(self, rig, seconds, pairs, minife):
        self.rig, self.seconds, self.pairs, self.minife = rig, seconds, pairs, minife

    def host(self, name):
        """The MPI, the launcher's words, and the program's. A short trial sizes the program to last long enough."""
        mpi = "mpich" if name.startswith("mpich") else "openmpi"
        launcher = [f"mpirun.{mpi}", *["--bind-to", "none"] * name.endswith("unbound"), "-n", str(RANKS)]

        def times_longer(*words):
            # The machine's speed drifts by a third between the trial and the launches.
            return 1.45 * self.seconds / seconds_in(self.rig.run([*TIMED, *launcher, *map(str, words)]))

        if name == "minife":
            # Its 200 iterations are fixed, so only its size can change.
            def words(side):
                return [self.minife, *(f"n{axis}={side}" for axis in "xyz"), "load_imbalance=40"]

            return mpi, launcher, words(math.ceil(140 * times_longer(*words(140)) ** (1 / 3)))
        if name == "lammps":
            words = ["lmp", "-in", SOURCES / "slab.lmp", "-log", "none", "-var", "steps"]
            return mpi, launcher, [*words, math.ceil(2000 * times_longer(*words, 2000))]
        wait_us = 1000 * int(name.split("-")[1].removesuffix("ms"))
        words = [self.rig.built(mpi, "straggler"), wait_us, 10**9]
        unit_s = self.rig.run([*launcher, *map(str, words), "1"]).split()[1]
        return mpi, launcher, [*words, math.ceil(self.seconds / (1.5e-6 * wait_us)), unit_s]

    def rate_alone(self):
        """A guest's work in a second, with one on each core as in a launch."""
        guests = [self.rig.start_guest(rank) for rank in range(RANKS)]
        time.sleep(0.05)
        start, before = time.monotonic(), self.rig.guests_work()
        time.sleep(ALONE_S)
        rate = (self.rig.guests_work() - before) / (time.monotonic() - start) / RANKS
        for guest in guests:
            guest.kill()
            guest.wait()
        return rate

    def baseline(self, mpi, launcher, words):
        out, timer = self.rig.folder / "waited", self.rig.built(mpi, "timer", "-shared", "-fPIC")
        printed = self.rig.run([*TIMED, *launcher, "env", f"LD_PRELOAD={timer}", *words], BENCH_OUT=out)
        return {"baseline_s": seconds_in(printed), "baseline_wait_s": float(out.read_text())}

    def reclaiming(self, mpi, launcher, words):
        rate, start = self.rate_alone(), time.monotonic()
        options = "reclaim", "--mpicc", f"mpicc.{mpi}", "--summary", "summary.json"
        launch_s = seconds_in(self.rig.fallow([*TIMED, *launcher, *words], *options, guest="compute"))
        around_s, work = time.monotonic() - start - launch_s, self.rig.guests_work()
        profile = json.loads((self.rig.folder / "summary.json").read_text())
        names = "guest_cpu_s", "slept_s", "slept_alone_s", "throttled_pct", "slowdown_bound_pct"
        return {name: profile["reclaimed"][name] for name in names} | {
            "launch_s": launch_s,
            "around_s": around_s,
            "work_s": 2 * work / (rate + self.rate_alone()),
            "in_mpi_s": sum(rank["wait_s"] + rank["transfer_s"] for rank in profile["by_rank"]),
        }

    def measure(self, name):
        mpi, launcher, words = self.host(name)
        # The first launch with an MPI builds the library.
        self.rig.fallow([*launcher, self.rig.built(mpi, "straggler"), "1", "1", "1"], "profile")
        rows = []
        for nth in range(self.pairs):
            first, second = (self.baseline, self.reclaiming)[:: -1 if nth % 2 else 1]
            rows.append(first(mpi, launcher, list(map(str, words))) | second(mpi, launcher, list(map(str, words))))
        return report(name, pl.DataFrame(rows), self.seconds)


def report(name, pairs, seconds):
    slowdowns = pairs.select(100 * (c("launch_s") / c("baseline_s") - 1)).to_series()
    reclaimed = mean_of(pairs.select(100 * c("work_s") / c("baseline_wait_s")).to_series())
    slowdown, bounds, (least, most) = mean_of(slowdowns), pairs["slowdown_bound_pct"], TARGETS[name]
    met = reclaimed.value >= least and slowdown.value <= most and pairs["baseline_s"].min() >= seconds
    is_bounded = bounds.max() < BOUND_PCT and slowdown.value <= bounds.mean()
    closed = c("in_mpi_s") * c("throttled_pct") / 100
    parts = {
        "closed blocks": closed,
        "spinning and transfer": c("in_mpi_s") - closed - c("slept_s"),
        "asleep with no guest": c("slept_alone_s"),
        "switching and waking": c("slept_s") - c("slept_alone_s") - c("guest_cpu_s"),
        "the guest's start and cold caches": c("guest_cpu_s") - c("work_s"),
        "less time in MPI than the baseline": c("baseline_wait_s") - c("in_mpi_s"),
    }
    missing = pairs.select(**{label: (100 * part / c("baseline_wait_s")).mean() for label, part in parts.items()})
    with_own = mean_of(pairs.select(100 * ((c("launch_s") + c("around_s")) / c("baseline_s") - 1)).to_series())
    waits_pct = 100 * pairs["baseline_wait_s"].sum() / RANKS / pairs["baseline_s"].sum()
    print(
        f"{name}: {pairs.height} pairs of {pairs['baseline_s'].min():.0f} s or more, {waits_pct:.0f}% waiting\n"
        f"  baselines {np.round(pairs['baseline_s'].to_numpy(), 1)} s\n"
        f"  reclaimed {reclaimed}%, slowdown {slowdown}%; "
        f"target {least}% at {most}% in {seconds:.0f} s: {verdict(met)}\n"
        f"  slowdowns {np.round(slowdowns.to_numpy(), 1)}, stated bounds {np.round(bounds.to_numpy(), 1)}; "
        f"target under {BOUND_PCT}% and over the mean slowdown: {verdict(is_bounded)}\n"
        f"  not reclaimed: {', '.join(f'{label} {pct:.1f}' for label, pct in missing.to_dicts()[0].items())}\n"
        f"  Fallow's own start and summary: {pairs['around_s'].mean():.2f} s, with which the slowdown is {with_own}%",
        flush=True,
    )
    return met and is_bounded


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--minife", type=lambda path: Path(path).absolute(), default=os.environ.get("MINIFE"))
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--pairs", type=int, default=6)
    parser.add_argument("hosts", nargs="*", default=list(TARGETS))
    chosen = parser.parse_args()
    absent = {"minife": not chosen.minife, "lammps": not shutil.which("lmp")}
    for name in filter(absent.get, chosen.hosts):
        print(f"{name} was not run: install Debian's lammps, and name a built miniFE with --minife")
    with tempfile.TemporaryDirectory() as folder:
        bench = Launches(Rig(folder), chosen.seconds, chosen.pairs, chosen.minife)
        results = [bench.measure(name) for name in chosen.hosts if not absent.get(name)]
    sys.exit(not all(results))
