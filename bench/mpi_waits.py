"""MPI, in paired blocks within one launch: what profiling costs, and how short waits and streaming guests fare.

usage: python bench/mpi_waits.py [--minife PATH] [--effort FACTOR] [PART...]

PATH is a miniFE.x built with Open MPI. The parts are calls, loop, sleep, lammps and minife.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from mpi_rig import MPIS, RANKS, SOURCES, Program, Rig
from run import verdict

CALL_NS, PROFILE_PCT, SLEEP_POINTS = 100, 1, 10
SPINS, NAPS = ("0", "50us", "500us"), ("20us", "50us", "100us", "200us")


class Bench:
    def __init__(self, rig, effort, minife):
        self.rig, self.effort, self.minife_path = rig, effort, minife

    def straggler(self, mpi, wait_us, rounds=70):
        """A block lasts 0.15 s, or ten steps if that is longer."""
        length = max(10, 100_000 // wait_us)
        steps = length * (1 + 3 * round(rounds * self.effort))
        return Program(mpi, (self.rig.built(mpi, "straggler"), wait_us, length, steps), length, length)

    def reclaim(self, name, program, least=0, most=None, guest="compute", options=()):
        found = self.rig.rounds(program, "reclaim", *options, guest=guest)
        met = most is None or (found.reclaimed.value >= least and found.slowdown.value <= most)
        target = f"; target {least}% at {most}%: {verdict(met)}" if most else ""
        print(
            f"{name}: reclaimed {found.reclaimed}%, slowdown {found.slowdown}%, baseline against itself "
            f"{found.itself}%, waits {found.waits.value:.0f}%, {found.count} rounds{target}",
            flush=True,
        )
        return met, found

    def calls(self):
        met = True
        for mpi, name in MPIS.items():
            launch = Program(mpi, (self.rig.built(mpi, "calls"),), 0, 0).launch()
            for line in self.rig.fallow(launch, "profile").splitlines():
                call, (base, low, more, high) = line.split("|")[0], map(float, line.split("|")[1:])
                met &= more <= CALL_NS
                added = f"{more:.0f} (quartiles {low:.0f} to {high:.0f})"
                print(f"{name}, {call}: {base:.0f} ns, and {added} more: {verdict(more <= CALL_NS)}", flush=True)
        return met

    def loop(self):
        results = []
        for mpi, name in MPIS.items():
            results.append(self.reclaim(f"{name}, 50 µs", self.straggler(mpi, 50), 0, 2))
            results.append(self.reclaim(f"{name}, 1 ms, streaming guest", self.straggler(mpi, 1000), 30, 3, "stream"))
        return all(met for met, _ in results)

    def sleep(self):
        """A setting of `sleep` has the same slowdown if its interval reaches down to adaptive's figure. If none
        does, the gentlest stands in."""
        met = True
        for mpi, name in MPIS.items():
            _, adaptive = self.reclaim(f"{name}, adaptive", self.straggler(mpi, 1000))
            program = self.straggler(mpi, 1000, 15)
            settings = [("--strategy", "sleep", "--spin", spin, "--nap", nap) for spin in SPINS for nap in NAPS]
            found = [self.reclaim(f"{name}, {' '.join(each[1:])}", program, options=each)[1] for each in settings]
            gentle = [each.reclaimed.value for each in found if each.slowdown.low <= adaptive.slowdown.value]
            lead = adaptive.reclaimed.value - max(
                gentle, default=min(found, key=lambda each: each.slowdown.value).reclaimed.value
            )
            print(
                f"{name}: {len(gentle)} settings have the same slowdown, and adaptive reclaims {lead:.1f} points more"
            )
            met &= lead >= SLEEP_POINTS
        print(f"Target {SLEEP_POINTS} points: {verdict(met)}")
        return met

    def lammps(self):
        if not shutil.which("lmp"):
            print("LAMMPS was not run: apt-get install lammps")
            return False
        steps = 40 * (4 + 3 * round(60 * self.effort))
        words = ("lmp", "-in", SOURCES / "slab.lmp", "-log", "none", "-var", "steps")
        self.show("LAMMPS", Program("openmpi", (*words, 1000), 0, 0))
        return self.application("LAMMPS", Program("openmpi", (*words, steps), 4, 60))

    def minife(self):
        if not self.minife_path:
            print("miniFE was not run: name a built one with --minife")
            return True
        words = (self.minife_path.absolute(), "nx=100", "ny=100", "nz=100", "load_imbalance=40")
        program = Program("openmpi", words, 40, 0, runs=round(20 * self.effort))
        (calls,) = (row["calls"] for row in self.show("miniFE", program)["by_call"] if row["call"] == "MPI_Allreduce")
        # After its setup come 200 iterations of two reductions each, and then a few more.
        program = replace(program, skip=calls // RANKS - 390)
        return self.application("miniFE", program)

    def application(self, name, program):
        # With no guest to settle in, blocks can be short, and the machine's drift then matters less.
        profiled = self.rig.rounds(replace(program, length=2, runs=max(1, program.runs // 3)), "profile")
        cheap = profiled.slowdown.value <= PROFILE_PCT
        control = f"baseline against itself {profiled.itself}%, {profiled.count} rounds"
        print(f"{name}, profiled: slowdown {profiled.slowdown}%, {control}: {verdict(cheap)}")
        streaming, _ = self.reclaim(f"{name}, streaming guest", program, 30, 3, "stream")
        return cheap and streaming

    def show(self, name, program):
        self.rig.fallow(program.launch(), "profile", "--summary", "profile.json")
        profile = json.loads((self.rig.folder / "profile.json").read_text())
        shares = ", ".join(f"{key} {profile[key]:.1f}" for key in profile if key.endswith("_pct"))
        print(
            f"{name}'s profile: {shares}, imbalance {profile['imbalance']}, {profile['stragglers']}, {profile['pop']}"
        )
        for site in profile["by_site"][:4]:
            print(f"  {site['wait_pct']:.1f}% in {site['calls']} {site['call']} at {site['site']}")
        return profile


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--minife", type=Path, default=os.environ.get("MINIFE"))
    parser.add_argument("--effort", type=float, default=1)
    parser.add_argument("parts", nargs="*", default=["calls", "loop", "sleep", "lammps", "minife"])
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Rig(folder), chosen.effort, chosen.minife)
        results = [getattr(bench, part)() for part in chosen.parts]
    sys.exit(not all(results))
