"""`fallow watch` on programs with planted causes: whether it names them, and what sampling their threads costs.

usage: python bench/stalls.py [causes] [cost] [--python PATH] [--first-seed N]

The programs are those of planted.py, on the stand-in GPU and two CPUs. --python names an interpreter that has PyTorch.
Without it they are plain Python.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from costs import cpu_s
from helpers.standin.gpus import HOPPER, KERNELS, SUMS, Gpus
from planted import PLANTED, PROGRAM, named
from run import verdict

from fallow.monitor.sampling.supervisor import python_command

KINDS = ("slow_transform", "few_workers", "slow_read", "serial", "checkpoint", "none")
SEEDS, RUN_S, PAIRS, PAIR_S, PROCESSES = 5, 15, 12, 10, 8
# Student's t for 95%, with PAIRS - 1 degrees of freedom.
T_95 = 2.201


def check_causes(planted, start, first_seed):
    right = dict.fromkeys(KINDS, 0)
    for nth, kind in enumerate(KINDS * SEEDS):
        start(
            python_command("fallow", "watch", "--quiet", "--summary=summary.json", "--"),
            planted(kind, first_seed + nth, RUN_S),
        ).wait()
        summary = json.loads(Path("summary.json").read_text())
        right[kind] += named(summary) == PLANTED[kind]
        print(
            f"  seed {first_seed + nth}, {kind}: idle {summary['stalls']['idle_pct']}%, named {named(summary)}",
            flush=True,
        )
    met = sum(right.values()) >= 0.9 * SEEDS * len(KINDS) and right["none"] == SEEDS
    print(f"Right, of {SEEDS} each: {right}. 90%, and every healthy run: {verdict(met)}")
    return met


def check_cost(planted, start, first_seed):
    """The workers fill both CPUs, so whatever sampling takes is taken from the program."""
    ways = {
        "plain": [],
        "no stacks": python_command("fallow", "watch", "--quiet", "--no-stacks", "--"),
        "watched": python_command("fallow", "watch", "--quiet", "--"),
    }
    rates, cores = {way: [] for way in ways}, {way: [] for way in ways}
    for nth in range(PAIRS):
        for way in list(ways)[:: 1 if nth % 2 else -1]:
            process = start(ways[way], [*planted("fixed_work", first_seed, PAIR_S), f"--workers={PROCESSES - 1}"])
            process.stdout.readline()
            began, before_s = time.monotonic(), cpu_s(process.pid)
            rates[way].append(float(process.stdout.readline()))
            cores[way].append(100 * (cpu_s(process.pid) - before_s) / (time.monotonic() - began))
            process.wait()
    met = True
    for way in ("no stacks", "plain"):
        slower = [100 * (other / watched - 1) for other, watched in zip(rates[way], rates["watched"], strict=True)]
        mean, margin = statistics.mean(slower), T_95 * statistics.stdev(slower) / PAIRS**0.5
        print(f"Slowdown against {way}: {mean:+.2f}% ± {margin:.2f}; under 1: {verdict(mean < 1)}")
        met &= mean < 1
    used, without = (statistics.mean(cores[way]) for way in ("watched", "no stacks"))
    print(f"{PROCESSES} processes: {used:.2f}% of a core ({without:.2f}% without stacks); under 2: {verdict(used < 2)}")
    return met and used < 2


def main():
    parts = {"causes": check_causes, "cost": check_cost}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", type=parts.__getitem__)
    parser.add_argument("--python")
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    def planted(*arguments):
        return [options.python or sys.executable, PROGRAM, *map(str, arguments), *["--torch"] * bool(options.python)]

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chdir(folder)
        gpus = Gpus(Path(folder, "gpus"))
        gpus.add("empty", HOPPER | SUMS | KERNELS)

        def start(wrapper, command):
            return subprocess.Popen([*wrapper, *command], env=gpus.environment, stdout=subprocess.PIPE)

        return int(not all([check(planted, start, options.first_seed) for check in options.parts or parts.values()]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
