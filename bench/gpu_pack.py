"""`fallow pack` on a real, otherwise idle NVIDIA GPU, in whole wall time.

usage: python bench/gpu_pack.py [light] [heavy] [overflow] [mps]     each takes under ten minutes
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time

from gpu_check import ENVIRONMENT, LOAD, print_results

from fallow.monitor.sampling.supervisor import python_command
from fallow.pack.mps import CONTROL

# Launches of about 1 ms, each followed by that many seconds of rest. Both take over 20 s.
LIGHT, HEAVY = (2100, 2_000_000, 0.009), (4400, 10_000_000, 0)
LIGHT_COUNT, WIDTHS, HEAVY_COUNT = 96, (8, 12, 16), 6


def command(launches, cycles, rest_s, held_mib=256):
    return shlex.join([*LOAD, "work", *map(str, (launches, cycles, rest_s, held_mib))])


def timed(words, lines):
    began = time.perf_counter()
    done = subprocess.run(
        words, input="\n".join(lines), text=True, env=ENVIRONMENT, stdout=subprocess.PIPE, check=False
    )
    return time.perf_counter() - began, done


def xargs_s(lines, width):
    took_s, done = timed(["xargs", "-d", "\n", "-n1", f"-P{width}", "sh", "-c"], lines)
    done.check_returncode()
    return took_s


def packed(lines, *options):
    with tempfile.TemporaryDirectory() as out:
        took_s, done = timed(python_command("fallow", "pack", "-", "--logs", out, "--format=json", *options), lines)
    return took_s, json.loads(done.stdout)


def check_light():
    """The commands are alike, so two in turn give the time of all."""
    lines = [command(*LIGHT)] * LIGHT_COUNT
    in_turn_s = xargs_s(lines[:2], 1) * LIGHT_COUNT / 2
    took_s, result = packed(lines)
    faster = in_turn_s / took_s
    text = (
        f"{LIGHT_COUNT} light commands on {len(os.sched_getaffinity(0))} CPUs, up to {result['most_per_gpu']} at once"
    )
    yield f"{text}: {faster:.1f} times as fast as in turn; at least 4", faster >= 4 and result["done"] == LIGHT_COUNT
    yield f"Its own estimate: {result['speedup']:.1f} times; at most 5% too high", result["speedup"] <= 1.05 * faster
    # Two whole rounds at each width are scaled up, which can only favour xargs.
    best_s, width = min((xargs_s(lines[: 2 * w], w) * LIGHT_COUNT / (2 * w), w) for w in WIDTHS)
    yield f"Against xargs -P {width}, the best: {best_s / took_s:.0%}; at least 75%", best_s / took_s >= 0.75


def check_heavy():
    lines = [command(*HEAVY)] * HEAVY_COUNT
    lost_pct = 100 * (packed(lines)[0] / xargs_s(lines, 1) - 1)
    yield f"{HEAVY_COUNT} heavy commands: {lost_pct:+.1f}% against in turn; at most 3", lost_pct <= 3


def check_overflow():
    """The first look small, so the large ones start beside each other."""
    total_mib = int(subprocess.check_output([*LOAD, "memory"], env=ENVIRONMENT))
    lines = [command(*LIGHT, round(share * total_mib)) for share in (0.01,) * 4 + (0.4, 0.45, 0.6, 0.01, 0.8)]
    result = packed(lines)[1]
    text = f"A mix that overflows memory: {result['done']} of {len(lines)} done, after {result['reruns']} reruns"
    yield text, result["done"] == len(lines) and result["reruns"] > 0


def check_mps():
    if not shutil.which(CONTROL):
        yield f"--mps is not checked, for want of {CONTROL}", None
        return
    result = packed([command(*LIGHT)] * 6 + [f"timeout -s KILL 8 {command(*LIGHT)}"], "--mps")[1]
    counts = result["done"], result["failed"], result["mps_restarts"]
    yield "With --mps and a client that is killed: {} done, {} failed, {} restarts".format(*counts), counts == (6, 1, 2)


if __name__ == "__main__":
    checks = {"light": check_light, "heavy": check_heavy, "overflow": check_overflow, "mps": check_mps}
    sys.exit(print_results(checks[name]() for name in sys.argv[1:] or checks))
