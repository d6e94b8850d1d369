"""`fallow doctor`'s checks: which probes, and which ways of attributing GPUs to jobs, work on this machine."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.records import Ticks, Trouble
from fallow.model.units import counted
from fallow.monitor.attribution.hooks import Hooks
from fallow.monitor.attribution.processes import Process, ProcessTable
from fallow.monitor.daemon.service import CLAIM_PREFIX
from fallow.monitor.sampling.messages import Found, SamplerOptions, known_values
from fallow.monitor.sampling.supervisor import Supervisor
from fallow.probes.base import EXPERIMENTAL, PROBES
from fallow.probes.cgroups import read_cgroup_use
from fallow.probes.network import Network
from fallow.probes.proc_stat import read_all
from fallow.probes.processes import Proc, in_container
from fallow.slurm.gres import Numbering

Status = Literal["works", "absent", "problem"]
_Verdict = tuple[Status, str]
_NO_JOB: _Verdict = "absent", "No job runs here now. Run this again while one does."
_PATIENCE_S = 40


@dataclass(frozen=True)
class Check:
    """`absent` is something that this machine lacks or does not need. `detail` ends with how to mend it."""

    area: str
    name: str
    status: Status
    detail: str
    experimental: bool = False


@dataclass(frozen=True)
class ProbeTrial:
    """`answered` has, for each device's UUID, the metrics that gave a value."""

    found: Found
    answered: dict[str, set[str]]
    troubles: tuple[str, ...]


def try_sampler(options: SamplerOptions) -> ProbeTrial:
    """Samples for a second, in a process that may hang or crash."""
    supervisor, values = Supervisor(options), b""
    troubles: list[str] = []
    never, unused = socket.socketpair()
    deadline, frames = time.monotonic() + _PATIENCE_S, 0
    with never, unused:
        while not frames and len(troubles) < 4 and time.monotonic() < deadline:
            for event in supervisor.poll(never.fileno()):
                if isinstance(event, Found):
                    supervisor.choose(event.devices)
                    frames += not event.devices
                elif isinstance(event, Trouble):
                    troubles.append(event.reason)
                elif isinstance(event, Ticks):
                    values, frames = event.values, 1
        supervisor.stop()
    devices = supervisor.found.devices
    known = {name: known_values(values, devices, name) for name in METRICS}
    answered = {device.uuid: {name for name in METRICS if known[name][device.uuid]} for device in devices}
    return ProbeTrial(supervisor.found, answered, tuple(dict.fromkeys(troubles)))


def probe_checks(trial: ProbeTrial) -> Iterator[Check]:
    devices, declined = trial.found.devices, trial.found.declined
    for reason in trial.troubles:
        detail = f"While sampling, {reason}. See: nvidia-smi, and dmesg for Xid errors."
        yield Check("probes", "sampler", "problem", detail)
    for probe in PROBES:
        if users := sum(device.probe == probe for device in devices):
            yield Check("probes", probe, "works", f"In use on {counted(users, 'GPU')}.", probe in EXPERIMENTAL)
        else:
            needs_nvml = probe != "amd-smi" and "nvml" in declined
            unused = "Needs NVML." if needs_nvml else "Not needed here." if devices else "Not tried."
            yield Check("probes", probe, "absent", declined.get(probe, unused), probe in EXPERIMENTAL)
    for device in devices:
        yield _device_check(device, trial.answered[device.uuid])


def _device_check(device: Device, answered: set[str]) -> Check:
    name = f"GPU {device.index}" + (f" {device.uuid[:12]}" if device.card_share < 1 else "")
    if not answered:
        return Check("gpus", name, "problem", f"{device.model or 'This GPU'} gives no reading. See: nvidia-smi")
    if device.probe == "amd-smi" and "memory_used_mib" not in device.metrics:
        return Check(
            "gpus", name, "problem", f"{device.model} gives no memory figures. Join the groups render and video."
        )
    fast = [metric for metric in device.metrics if metric not in device.slow_metrics]
    lists = {
        "At every tick": [metric for metric in fast if metric in answered],
        "Less often": device.slow_metrics,
        "Offered, but blank now, as when DCGM is paused": [metric for metric in fast if metric not in answered],
        "Not measured": [metric for metric in METRICS if metric not in device.metrics],
    }
    detail = " ".join(f"{label}: {', '.join(metrics)}." for label, metrics in lists.items() if metrics)
    is_experimental = device.probe in EXPERIMENTAL
    return Check("gpus", name, "works", f"{device.model}, through {device.probe}. {detail}", is_experimental)


def attribution_checks(devices: Sequence[Device], numbering: Numbering, hooks: Path) -> list[Check]:
    table = ProcessTable(Proc())
    table.refresh()
    members = [process for process in table.processes.values() if process.step]
    verdicts = {
        "processes": _visibility(table),
        "ancestry": _ancestry(members),
        "cgroups": _cgroups(members),
        "environment": _environment(members, table.proc),
        "prolog": _prolog(hooks),
    }
    if devices:
        verdicts["numbering"] = _numbering(devices, numbering)
    return [Check("attribution", name, *verdict) for name, verdict in verdicts.items()]


def _visibility(table: ProcessTable) -> _Verdict:
    if 1 not in table.processes:
        return "problem", "/proc hides other users' processes. Run the monitor in the group of hidepid."
    if in_container():
        return "problem", "This is a container, whose process ids are not the driver's. Run the monitor on the host."
    return "works", "All processes are visible, under the ids that the driver gives."


def _ancestry(members: Sequence[Process]) -> _Verdict:
    if not any(process.is_stepd for process in members):
        return _NO_JOB
    jobs = {process.step.job for process in members if process.step}
    return "works", f"Found {counted(len(jobs), 'job')} through slurmstepd."


def _cgroups(members: Sequence[Process]) -> _Verdict:
    if cgroup := next((process.cgroup for process in members if process.cgroup), None):
        kind = f"Version {2 if '' in cgroup.paths else 1}, named by {'SLUID' if cgroup.sluid else 'job id'}."
        counts = read_cgroup_use(cgroup.paths, Path("/sys/fs/cgroup"))
        return "works", f"{kind} CPU time and memory come from {'them' if counts else 'the processes'}."
    advice = "Jobs have none, so a process that leaves its parent can be missed. Set ProctrackType=proctrack/cgroup."
    return ("absent", advice) if members else _NO_JOB


def _environment(members: Sequence[Process], proc: Proc) -> _Verdict:
    tasks = [process for process in members if process.stat.name != "slurmstepd"]
    if any(proc.environment(process.pid) is None and proc.stat(process.pid) for process in tasks):
        advice = "Run the monitor from its systemd unit, or install the prolog."
        return "problem", f"This user cannot read which GPUs other users' jobs hold. {advice}"
    return ("works", "Jobs' environments say which GPUs they hold.") if tasks else _NO_JOB


def _prolog(hooks: Path) -> _Verdict:
    if notes := sum(note.is_start for note in Hooks(hooks).new_notes()):
        return "works", f"{hooks} has notes of {counted(notes, 'job')}."
    is_closed = os.path.lexists(hooks) and not os.access(hooks, os.R_OK)
    seen = "is closed to this user" if is_closed else "has no note of a job"
    return "absent", f"{hooks} {seen}. The prolog is optional: fallow monitor --write-setup DIR"


def _numbering(devices: Sequence[Device], numbering: Numbering) -> _Verdict:
    if numbering.file and None in numbering.arrange(devices):
        return "problem", f"{numbering.file} lists device files that no GPU here has. Inside a job that is expected."
    if numbering.file:
        return "works", f"Slurm's GPU numbers follow {numbering.file}."
    minors = [device.minor for device in devices if device.minor is not None]
    if minors == sorted(minors):
        return "works", "The driver and the device files number the GPUs alike."
    return "problem", "The driver and the device files number the GPUs differently. Name gres.conf with --gres-conf."


def host_checks() -> Iterator[Check]:
    kinds = Network(time.monotonic_ns()).kinds
    for kind in ("infiniband", "ethernet"):
        verdict: _Verdict = ("works", "Its bytes are counted.") if kind in kinds else ("absent", "No such port.")
        yield Check("host", kind, *verdict)
    if f"@{CLAIM_PREFIX}".encode() in read_all("/proc/net/unix"):
        yield Check("host", "monitor", "works", "A monitor runs here.")
    else:
        yield Check("host", "monitor", "absent", "None runs here. Start one with: fallow monitor --store DIR")
