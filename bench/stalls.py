"""`fallow watch` on programs with planted causes: whether it names them, and what sampling their threads costs.

usage: python bench/stalls.py [causes] [cost] [--python PATH] [--first-seed N]

The programs are those of planted.py, on the stand-in GPU and two CPUs. --python names an interpreter that has PyTorch.
Without it they are plain Python.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
from costs import cpu_s
from helpers.standin.gpus import HOPPER, KERNELS, SUMS, Gpus
from planted import PLANTED, PROGRAM, named
from run import verdict

from fallow.monitor.sampling.supervisor import python_command

KINDS = ("slow_transform", "few_workers", "slow_read", "serial", "checkpoint", "none")
SEEDS, RUN_S, PROCESSES, WARM_S, PAIRS, HALF_S = 5, 15, 8, 20, 250, 1


def check_causes(planted, start, first_seed):
    right = dict.fromkeys(KINDS, 0)
    for nth, kind in enumerate(KINDS * SEEDS):
        start(
            python_command("fallow", "watch", "--quiet", "--summary=summary.json", "--"),
            planted(kind, first_seed + nth, RUN_S),
        ).communicate()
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
    """The workers fill both CPUs, so whatever sampling takes is taken from the program.

    The machine's speed drifts by more than the effect. So pairs are short: `watch` is stopped in one of each.
    """
    command = [*planted("fixed_work", first_seed, 10**6), f"--workers={PROCESSES - 1}"]
    watch = start(python_command("fallow", "watch", "--quiet", "--"), command)
    steps = []
    threading.Thread(target=lambda: steps.extend(map(float, watch.stdout)), daemon=True).start()
    time.sleep(WARM_S)
    spans, used_s = [], 0
    for nth in range(2 * PAIRS):
        is_on = nth % 4 in (0, 3)
        watch.send_signal(signal.SIGCONT if is_on else signal.SIGSTOP)
        began, before_s = time.monotonic(), cpu_s(watch.pid)
        time.sleep(HALF_S)
        spans.append((is_on, began, time.monotonic()))
        used_s += cpu_s(watch.pid) - before_s
    time.sleep(1)
    watch.send_signal(signal.SIGCONT)
    watch.terminate()
    watch.wait()
    steps.sort()
    rates = {way: [] for way in (True, False)}
    for is_on, began, ended in spans:
        rates[is_on].append(np.diff(np.interp([began, ended], steps, range(len(steps))))[0] / (ended - began))
    slower = 100 * (np.array(rates[False]) - rates[True]) / np.mean(rates[False])
    mean, margin, used = slower.mean(), 1.96 * slower.std(ddof=1) / PAIRS**0.5, 100 * used_s / PAIRS / HALF_S
    print(f"Slowdown in {PAIRS} pairs: {mean:+.2f}% ± {margin:.2f}; under 1: {verdict(mean < 1)}")
    print(
        f"`watch` without the GPU's sampler, {PROCESSES} processes: {used:.2f}% of a core; under 2: {verdict(used < 2)}"
    )
    return mean < 1 and used < 2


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
            return subprocess.Popen(
                [*wrapper, *command], env=gpus.environment | {"PYTHONWARNINGS": "ignore"}, stdout=subprocess.PIPE
            )

        return int(not all([check(planted, start, options.first_seed) for check in options.parts or parts.values()]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
