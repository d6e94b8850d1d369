"""Timing a site's own benchmark on CPUs and on GPUs."""

import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from statistics import median

from fallow.model.by_type import check_positive
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.progress import report_progress
from fallow.model.units import rounded

_SHORTEST_S, _NOTABLE_SPREAD = 10, 1.1


@dataclass(frozen=True)
class Timing:
    """Times are medians of whole runs. The range pairs the fastest CPU run with the slowest GPU run, and vice versa."""

    su_per_gpu_hour: float
    su_per_gpu_hour_range: tuple[float, float]
    basis: str
    cores: int
    gpus: int
    repeats: int
    cpu_run_s: float
    gpu_run_s: float
    notices: tuple[Notice, ...]


def time_benchmark(cpu: str, gpu: str, *, cores: int, gpus: int = 1, repeats: int = 3) -> Timing:
    """Time two shell commands that do the same work, in turns. Their output goes to standard error."""
    for value, flag in ((cores, "--cores"), (gpus, "--gpus"), (repeats, "--repeats")):
        check_positive(value, flag)
    gpu_s, cpu_s, used_s = list[float](), list[float](), 0.0
    for nth in range(repeats):
        report_progress("Timing the benchmark", nth / repeats)
        gpu_s.append(_timed(gpu, "--gpu")[0])
        took_s, own_s = _timed(cpu, "--cpu")
        cpu_s.append(took_s)
        used_s += own_s
    notices = []
    if min(*cpu_s, *gpu_s) < _SHORTEST_S:
        notices.append(Notice("warning", f"A run took under {_SHORTEST_S} s, so its start-up weighs on the rate."))
    if max(max(times) / min(times) for times in (cpu_s, gpu_s)) > _NOTABLE_SPREAD:
        notices.append(
            Notice("warning", "Runs of one command differed by over 10%. Use idle nodes, or more --repeats.")
        )
    if (busy := used_s / sum(cpu_s)) < cores / 2:
        text = f"The CPU command kept {busy:.1f} of its {cores} cores busy here."
        notices.append(Notice("warning", f"{text} Unless it ran elsewhere, as under srun, the rate is too high."))

    def rate(on_cpus_s: float, on_gpus_s: float) -> float:
        return rounded(on_cpus_s * cores / (on_gpus_s * gpus))

    span = rate(min(cpu_s), max(gpu_s)), rate(max(cpu_s), min(gpu_s))
    middle = median(cpu_s), median(gpu_s)
    return Timing(rate(*middle), span, "measured", cores, gpus, repeats, *middle, tuple(notices))


def _timed(command: str, flag: str) -> tuple[float, float]:
    """Run the command, and return its wall-clock and CPU seconds."""
    if not command.strip():
        raise InputError(f"{flag} needs a command.")
    before_s, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    status = subprocess.call(command, shell=True, stdin=subprocess.DEVNULL, stdout=sys.__stderr__)
    took_s = time.perf_counter() - began
    if status:
        how = f"exit status {status}" if status > 0 else f"signal {-status}"
        raise InputError(f"the {flag} command {command!r} failed with {how}, so no rate is given.")
    return took_s, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before_s
