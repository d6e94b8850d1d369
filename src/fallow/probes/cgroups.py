"""A Slurm job's cgroup: its name, and the CPU time and memory that it counts."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from fallow.model.samples.devices import MIB
from fallow.probes.proc_stat import read_small, read_total

# Users can make cgroups of any name under user.slice, so those never count.
_JOB = re.compile(
    r"^\d+:(?P<controllers>[^:\n]*):(?P<path>(?!/user\.slice/)(?:/[^/\n]+)*?/(?:"
    r"slurm(?:_(?P<node1>[^/\n]+))?/uid_(?P<uid>\d+)/job_(?P<job1>\d+)"
    r"|(?:(?P<node2>[^/\n]+)_)?slurmstepd\.scope/(?:job_(?P<job2>\d+)|(?P<sluid>s[0-9A-Z]{13}))"
    r"))(?:/step_(?P<step>\w+))?(?:/|$)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class JobCgroup:
    """From Slurm 26.05, a job's cgroup is named by SLUID, not job id. `paths` are by controller, or "" for v2."""

    job_id_raw: str | None
    sluid: str | None
    step: str | None
    node: str | None
    uid: int | None
    paths: dict[str, str] = field(compare=False)


def parse_job_cgroup(listing: str) -> JobCgroup | None:
    """The job's cgroup in the text of /proc/PID/cgroup, or None."""
    found = list(_JOB.finditer(listing)) if "slurm" in listing else []
    if not found:
        return None
    first = found[0]
    return JobCgroup(
        job_id_raw=first["job1"] or first["job2"],
        sluid=first["sluid"],
        step=first["step"],
        node=first["node1"] or first["node2"],
        uid=int(first["uid"]) if first["uid"] else None,
        paths={controller: line["path"] for line in found for controller in line["controllers"].split(",")},
    )


def read_cgroup_use(paths: dict[str, str], root: Path) -> tuple[float, float] | None:
    """CPU seconds so far, and MiB of memory without the file cache. None unless the cgroup counts both."""
    if "" in paths:
        cpu = read_total(f"{root}{paths['']}/cpu.stat", b"usage_usec")
        memory = read_total(f"{root}{paths['']}/memory.stat", b"anon", b"shmem")
        return None if cpu is None or memory is None else (cpu / 1e6, memory / MIB)
    if not {"cpuacct", "memory"} <= paths.keys():
        return None
    nanoseconds = read_small(f"{root}/cpuacct{paths['cpuacct']}/cpuacct.usage")
    memory = read_total(f"{root}/memory{paths['memory']}/memory.stat", b"total_rss", b"total_shmem")
    return None if not nanoseconds or memory is None else (int(nanoseconds) / 1e9, memory / MIB)
