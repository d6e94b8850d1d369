"""`fallow watch` on a real GPU: its readings, the cause of a stall, its cost, and how much it slows a job."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from costs import children_of, cpu_s
from gpu_rig import ENVIRONMENT, FIRST_GPU, LOAD, output_of
from planted import PLANTED, PROGRAM, named

from fallow.monitor.sampling.supervisor import python_command

# Blocks (0 for one on each SM), seconds busy, seconds idle, and the finding that must be made.
DUTIES = {
    "every SM, always": (0, 1, 0, None),
    "every SM, 0.35 s of each 0.7 s": (0, 0.35, 0.35, None),
    "every SM, 0.2 s of each 1 s": (0, 0.2, 0.8, None),
    "one block, always": (1, 1, 0, "few_sms"),
    "memory held, no work": (1, 0, 1, "idle_memory"),
}
# Launches and cycles, for about 2.5 s each.
WORK = {"long kernels": (500, 10_000_000), "short kernels": (200_000, 10_000)}
DUTY_S, COST_S, ROUNDS, TOLERANCE = 12, 12, 5, 4


def watch(*options):
    return python_command("fallow", "watch", "--quiet", *options, "--")


def check_readings(shrink):
    for name, (*shape, rule) in DUTIES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "summary.json")
            known = output_of([*watch("--summary", path), *LOAD, "duty", max(2, DUTY_S / shrink), *shape])
            summary = json.loads(path.read_text())
        (gpu,) = summary["gpus"]
        busy_pct = 100 * known["busy_s"] / summary["run_s"]
        expected = {"busy_pct": busy_pct, "sm_active_pct": busy_pct * known["sm_share"]}
        expected = {metric: value for metric, value in expected.items() if gpu[metric] is not None}
        met = all(abs(gpu[metric] - value) <= TOLERANCE for metric, value in expected.items())
        met &= gpu["measured_pct"] > 97 and known["held_mib"] <= gpu["memory_peak_mib"] < known["held_mib"] + 1500
        if rule and (rule != "few_sms" or "sm_active_pct" in expected):
            met &= rule in [finding["rule"] for finding in summary["findings"]]
        figures = ", ".join(f"{metric} {gpu[metric]:.1f} for {value:.1f}" for metric, value in expected.items())
        yield f"{name}, through {gpu['probe']}: {figures}, {gpu['memory_peak_mib']} MiB", met and bool(expected)


def cost_pct(command, seconds, with_helpers=True):
    """Of a core, for the command and its helpers, while the GPU is at work."""
    load = [*LOAD, "duty", str(1.25 * seconds), "0", "0.35", "0.35"]
    with subprocess.Popen(load, env=ENVIRONMENT, stdout=subprocess.DEVNULL):
        process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        time.sleep(seconds / 4)
        pids = [process.pid, *(children_of(process.pid) if with_helpers else ())]
        before = sum(map(cpu_s, pids))
        time.sleep(seconds)
        used_s = sum(map(cpu_s, pids)) - before
        process.terminate()
        process.wait()
    return 100 * used_s / seconds


def check_cost(shrink):
    seconds = COST_S / shrink
    usual = cost_pct([*watch(), "sleep", "600"], seconds)
    yield f"Cost with the default metrics: {usual:.2f}% of a core; under 1", usual < 1
    yield f"Cost with --all-metrics: {cost_pct([*watch('--all-metrics'), 'sleep', '600'], seconds):.2f}%", None
    if shutil.which("nvidia-smi"):
        fields = "--query-gpu=utilization.gpu,utilization.memory,memory.used,power.draw"
        smi = cost_pct(
            ["nvidia-smi", f"--id={FIRST_GPU}", fields, "--format=csv", "-lms", "100"], seconds, with_helpers=False
        )
        yield f"Cost of nvidia-smi -lms 100, which has no SM activity or links: {smi:.2f}%", None


def check_slowdown(shrink):
    for name, (launches, cycles) in WORK.items():
        slower = []
        for nth in range(max(1, ROUNDS // shrink)):
            # The order alternates, so that warming up favours neither.
            ways = [("plain", []), ("watched", watch())][:: 1 if nth % 2 else -1]
            times = {way: output_of([*wrapper, *LOAD, "work", launches // shrink, cycles]) for way, wrapper in ways}
            slower.append(100 * (times["watched"] / times["plain"] - 1))
        middle = statistics.median(slower)
        yield f"Slowdown of {name}: {middle:+.2f}% ({min(slower):+.2f} to {max(slower):+.2f}); under 0.5", middle < 0.5


def check_starved(shrink):
    """A training loop whose one loader worker cannot keep up, and the same loop well fed."""
    for kind in ("few_workers", "none"):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *watch("--summary", "summary.json"),
                sys.executable,
                PROGRAM,
                kind,
                "1",
                str(max(2, DUTY_S / shrink)),
            ]
            subprocess.run(command, env=ENVIRONMENT, cwd=folder, stdout=subprocess.DEVNULL, check=True)
            summary = json.loads(Path(folder, "summary.json").read_text())
        function, cause = found = named(summary)
        text = f"{cause} in {function}" if cause else "no cause"
        yield f"Training with {kind} planted: idle for {summary['stalls']['idle_pct']}%, {text}", found == PLANTED[kind]
