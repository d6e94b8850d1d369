"""The CPUs and memory that a sweep may use."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fallow.model.samples.devices import MIB
from fallow.probes.proc_stat import read_small, read_total
from fallow.probes.processes import text


@dataclass(frozen=True)
class Host:
    cores: float
    memory_mib: float


def this_host(variables: Mapping[str, str], root: Path = Path("/")) -> Host:
    """The least of what the machine has free, its cgroups allow, and Slurm has allocated."""

    def words(path: Path | str) -> list[str]:
        return text(read_small(str(root / path)) or b"").split()

    def slurms(name: str) -> int:
        return int(value) if (value := variables.get(f"SLURM_{name}", "")).isdecimal() else 0

    cores: list[float] = [len(os.sched_getaffinity(0)), slurms("CPUS_ON_NODE")]
    memory = [(read_total(str(root / "proc/meminfo"), b"MemAvailable:") or 0) / 1024]
    memory += [slurms("MEM_PER_NODE"), slurms("MEM_PER_CPU") * slurms("CPUS_ON_NODE")]
    memory.append(slurms("MEM_PER_GPU") * slurms("GPUS_ON_NODE"))
    own = Path(next((line[4:] for line in words("proc/self/cgroup") if line.startswith("0::/")), ""))
    for folder in (Path("sys/fs/cgroup") / group for group in (own, *own.parents)):
        quota, period, *_ = [*words(folder / "cpu.max"), "", ""]
        cores.append(int(quota) / int(period) if quota.isdecimal() else 0)
        memory += [int(limit) / MIB for limit in words(folder / "memory.max") if limit.isdecimal()]
    return Host(min(filter(None, cores)), min(filter(None, memory), default=float("inf")))
