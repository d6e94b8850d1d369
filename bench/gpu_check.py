"""`fallow watch` on a real, otherwise idle NVIDIA GPU: its readings, its cost, and how much it slows a job.

It uses the first visible GPU, changes none of its settings, and takes about seven minutes.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from costs import children_of, cpu_s
from run import verdict

from fallow import check_machine
from fallow.monitor.sampling.supervisor import python_command

LOAD = [sys.executable, str(Path(__file__).with_name("gpu_load.py"))]
FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
# As in a job, where watch samples only the GPUs that are named.
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": FIRST_GPU, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "SLURM_JOB_ID": "1"}
# Blocks (0 for one on each SM), seconds busy, seconds idle, and the finding that must be made.
DUTIES = {
    "every SM, always": (0, 1, 0, None),
    "every SM, 0.35 s of each 0.7 s": (0, 0.35, 0.35, None),
    "every SM, 0.2 s of each 1 s": (0, 0.2, 0.8, None),
    "one block, always": (1, 1, 0, "few_sms"),
    "memory held, no work": (1, 0, 1, "idle_memory"),
}
# Launches and cycles, for about 5 s each.
WORK = {"long kernels": (1000, 10_000_000), "short kernels": (300_000, 10_000)}
DUTY_S, COST_S, ROUNDS, TOLERANCE = 12, 25, 7, 4


def watch(*options):
    return python_command("fallow", "watch", "--quiet", *options, "--")


def output_of(command):
    return json.loads(subprocess.check_output(list(map(str, command)), env=ENVIRONMENT))


def check_readings(folder):
    for name, (*shape, rule) in DUTIES.items():
        known = output_of([*watch("--summary", folder / "summary.json"), *LOAD, "duty", DUTY_S, *shape])
        summary = json.loads((folder / "summary.json").read_text())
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


def cost_pct(command, with_helpers):
    """Of a core, for the command and its helpers, while the GPU is at work."""
    load = [*LOAD, "duty", str(COST_S + 8), "0", "0.35", "0.35"]
    with subprocess.Popen(load, env=ENVIRONMENT, stdout=subprocess.DEVNULL):
        process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        time.sleep(6)
        pids = [process.pid, *(children_of(process.pid) if with_helpers else ())]
        before = sum(map(cpu_s, pids))
        time.sleep(COST_S)
        used_s = sum(map(cpu_s, pids)) - before
        process.terminate()
        process.wait()
    return 100 * used_s / COST_S


def check_cost():
    usual = cost_pct([*watch(), "sleep", "600"], True)
    yield f"Cost with the default metrics: {usual:.2f}% of a core; under 1", usual < 1
    yield f"Cost with --all-metrics: {cost_pct([*watch('--all-metrics'), 'sleep', '600'], True):.2f}%", None
    if shutil.which("nvidia-smi"):
        fields = "--query-gpu=utilization.gpu,utilization.memory,memory.used,power.draw"
        smi = cost_pct(["nvidia-smi", f"--id={FIRST_GPU}", fields, "--format=csv", "-lms", "100"], False)
        yield f"Cost of nvidia-smi -lms 100, which has no SM activity or links: {smi:.2f}%", None


def check_slowdown():
    for name, size in WORK.items():
        slower = []
        for nth in range(ROUNDS):
            # The order alternates, so that warming up favours neither.
            ways = [("plain", []), ("watched", watch())][:: 1 if nth % 2 else -1]
            times = {way: output_of([*wrapper, *LOAD, "work", *size]) for way, wrapper in ways}
            slower.append(100 * (times["watched"] / times["plain"] - 1))
        middle = statistics.median(slower)
        yield f"Slowdown of {name}: {middle:+.2f}% ({min(slower):+.2f} to {max(slower):+.2f}); under 0.5", middle < 0.5


def print_results(groups):
    """Returns the exit status."""
    checks = check_machine().checks
    if not any(check.area == "probes" and check.status == "works" and check.name != "amd-smi" for check in checks):
        sys.exit("There is no NVIDIA GPU here, so nothing was checked. See: fallow doctor")
    print(next(check.detail for check in checks if check.area == "gpus"))
    missed = False
    for results in groups:
        for text, met in results:
            print(text if met is None else f"{text}: {verdict(met)}", flush=True)
            missed |= met is False
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(print_results([check_readings(Path(name)), check_cost(), check_slowdown()]))
