"""`fallow pack` on a real GPU, in whole wall time."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time

from gpu_rig import ENVIRONMENT, LOAD, output_of

from fallow.monitor.sampling.supervisor import python_command
from fallow.pack.mps import CONTROL

# Launches, cycles, and the seconds of rest after each launch. Light ones keep the GPU about 5% busy. Both take 20 s.
LIGHT, HEAVY = (1000, 2_000_000, 0.019), (4000, 10_000_000, 0)
LIGHT_COUNT, WIDTHS, HEAVY_COUNT = 96, (16, 24), 3


def command(work, shrink, held_mib=256):
    launches, cycles, rest_s = work
    return shlex.join([*LOAD, "work", *map(str, (launches // shrink, cycles, rest_s, held_mib))])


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


def check_light(shrink):
    """The commands are alike, so one gives the time of all in turn."""
    count = LIGHT_COUNT // shrink
    lines = [command(LIGHT, shrink)] * count
    in_turn_s = xargs_s(lines[:1], 1) * count
    took_s, result = packed(lines)
    faster = in_turn_s / took_s
    text = f"{count} light commands on {len(os.sched_getaffinity(0))} CPUs, up to {result['most_per_gpu']} at once"
    yield f"{text}: {faster:.1f} times as fast as in turn; at least 4", faster >= 4 and result["done"] == count
    yield f"Its own estimate: {result['speedup']:.1f} times; at most 5% too high", result["speedup"] <= 1.05 * faster
    # One whole round at each width is scaled up.
    best_s, width = min((xargs_s(lines[:w], w) * count / min(w, count), w) for w in WIDTHS)
    yield f"Against xargs -P {width}, the best: {best_s / took_s:.0%}; at least 75%", best_s / took_s >= 0.75


def check_heavy(shrink):
    lines = [command(HEAVY, shrink)] * HEAVY_COUNT
    lost_pct = 100 * (packed(lines)[0] / (xargs_s(lines[:1], 1) * HEAVY_COUNT) - 1)
    yield f"{HEAVY_COUNT} heavy commands: {lost_pct:+.1f}% against in turn; at most 3", lost_pct <= 3


def check_overflow(shrink):
    """The first look small, so the large ones start beside each other."""
    total_mib = output_of([*LOAD, "memory"])
    lines = [
        command(LIGHT, 2 * shrink, round(share * total_mib)) for share in (0.01,) * 4 + (0.4, 0.45, 0.6, 0.01, 0.8)
    ]
    result = packed(lines)[1]
    text = f"A mix that overflows memory: {result['done']} of {len(lines)} done, after {result['reruns']} reruns"
    yield text, result["done"] == len(lines) and result["reruns"] > 0


def check_mps(shrink):
    if not shutil.which(CONTROL):
        yield f"--mps is not checked, for want of {CONTROL}", None
        return
    light = command(LIGHT, 2 * shrink)
    result = packed([light] * 6 + [f"timeout -s KILL {4 / shrink} {light}"], "--mps")[1]
    counts = result["done"], result["failed"], result["mps_restarts"]
    yield "With --mps and a client that is killed: {} done, {} failed, {} restarts".format(*counts), counts == (6, 1, 2)
