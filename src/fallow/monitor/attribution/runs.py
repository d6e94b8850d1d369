"""What is known of one run of a job on this node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fallow.model.samples.records import Holder
from fallow.monitor.attribution.hooks import Note
from fallow.monitor.attribution.processes import Process, Step, user_name
from fallow.probes.cgroups import read_cgroup_use
from fallow.probes.host_memory import HostMemory
from fallow.probes.processes import Proc, text
from fallow.slurm.ids import is_number

# These steps last as long as the job does, and inherit the GPUs of the whole job on its first node.
_FIRST_STEPS = ("batch", "interactive")
_LASTING_STEPS = (*_FIRST_STEPS, "extern")
_VARIABLES = (b"SLURM", b"CUDA_VISIBLE_DEVICES", b"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_SIGNS_OF_SHARING = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")


def printed_id(variables: Mapping[str, str]) -> str | None:
    """`4_0` for an array's task, `7+1` for a part of a heterogeneous job, else the raw id."""
    raw, array, task, leader = (
        variables.get(f"SLURM_{name}", "") for name in ("JOB_ID", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "HET_JOB_ID")
    )
    leader = leader or variables.get("SLURM_JOB_ID_HET_GROUP_0", "")
    if not is_number(raw):
        return None
    if is_number(array) and is_number(task):
        return f"{array}_{task}"
    return f"{leader}+{int(raw) - int(leader)}" if is_number(leader) and int(raw) >= int(leader) else raw


def restart_count(variables: Mapping[str, str]) -> int | None:
    count = variables.get("SLURM_JOB_RESTART_COUNT") or variables.get("SLURM_RESTART_COUNT", "0")
    return int(count) if is_number(count) else None


def gpu_listing(variables: Mapping[str, str], name: str) -> str:
    """The job's GPUs as Slurm's numbers, or as UUIDs for MIG. CUDA's own numbers are no use: they restart at 0."""
    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    return visible if name in variables and visible.startswith(("MIG-", "GPU-")) else variables.get(name, "")


def slurm_variables(process: Process, proc: Proc) -> dict[str, str]:
    """The process's Slurm and CUDA variables. Empty unless they are those of its own job."""
    found = proc.environment(process.pid) or {}
    variables = {text(name): text(value) for name, value in found.items() if name.startswith(_VARIABLES)}
    return variables if process.step and process.step.job == variables.get("SLURM_JOB_ID") else {}


class ProcessMeter:
    """CPU time and memory of a changing set of processes."""

    def __init__(self, proc: Proc) -> None:
        self._proc, self._memory = proc, HostMemory(proc)
        self._cpu_s: dict[Step | None, float] = {}

    def read(self, processes: Iterable[Process]) -> tuple[float, float]:
        """CPU seconds so far, and MiB now. A step's time never falls, even when an orphan ends and takes its own."""
        steps: dict[Step | None, list[int]] = {}
        for process in processes:
            steps.setdefault(process.step, []).append(process.pid)
        everyone = []
        for step, pids in steps.items():
            stats = [stat for pid in pids if (stat := self._proc.stat(pid))]
            self._cpu_s[step] = max(self._cpu_s.get(step, 0), sum(stat.cpu_s for stat in stats))
            everyone += stats
        return sum(self._cpu_s.values()), self._memory.mib(everyone)


@dataclass
class JobRun:
    """`listings` are lists of its GPUs from the environment, which the prolog's note overrules."""

    job: str
    start_ns: int
    meter: ProcessMeter
    members: dict[int, Process] = field(default_factory=dict)
    note: Note | None = None
    listings: set[str] = field(default_factory=set)
    touched: set[str] = field(default_factory=set)
    job_id: str | None = None
    sluid: str | None = None
    restart: int | None = None
    user: str | None = None
    end_ns: int | None = None
    had_task: bool = False
    shares_gpus: bool = False
    lasting_steps: set[Step] = field(default_factory=set)
    cgroup_paths: dict[str, str] = field(default_factory=dict)
    metered: tuple[int, float] | None = None

    def __post_init__(self) -> None:
        self.key = f"{self.job}@{self.start_ns}"

    @property
    def has_whole_gpus(self) -> bool:
        """Whether the job is known not to share its GPUs. Only a task's environment tells."""
        return bool(self.listings) and not self.shares_gpus

    def holder(self) -> Holder:
        raw = self.job if self.job.isdecimal() else None
        return Holder(self.key, "job", self.start_ns, self.job_id, raw, self.sluid, self.restart, self.user)

    def take_note(self, note: Note) -> None:
        self.note = note
        self.sluid = note.fields.get("SLURM_JOB_SLUID", self.sluid)
        self.user = note.fields.get("SLURM_JOB_USER", self.user)
        if "SLURM_JOB_RESTART_COUNT" in note.fields:
            self.restart = restart_count(note.fields)

    def add(self, process: Process, proc: Proc, variables: Mapping[str, str]) -> None:
        assert process.step
        self.members[process.pid] = process
        self.had_task |= not process.is_stepd
        if process.step.name in _LASTING_STEPS:
            self.lasting_steps.add(process.step)
        if cgroup := process.cgroup:
            self.cgroup_paths |= cgroup.paths
            self.sluid = cgroup.sluid or self.sluid
        can_name_user = not self.user and process.stat.name != "slurmstepd"
        if can_name_user and (uid := (cgroup and cgroup.uid) or proc.uid(process.pid)):
            self.user = user_name(uid)
        if variables:
            self._describe(process.step.name, variables)

    def has_work(self) -> bool:
        """Whether work is left. A slurmstepd counts only before any task, or as extern, which has none from 25.05."""
        return any(
            not (self.had_task and process.is_stepd) or (process.step and process.step.name == "extern")
            for process in self.members.values()
        )

    def use(self, cgroups: Path) -> tuple[float, float]:
        """CPU seconds so far, and MiB of memory now."""
        if self.cgroup_paths and (counted := read_cgroup_use(self.cgroup_paths, cgroups)):
            return counted
        return self.meter.read(self.members.values())

    def _describe(self, step: str | None, variables: Mapping[str, str]) -> None:
        self.job_id = self.job_id or printed_id(variables)
        self.shares_gpus |= any(name in variables for name in _SIGNS_OF_SHARING)
        if self.restart is None:
            self.restart = restart_count(variables)
        if listing := gpu_listing(variables, "SLURM_JOB_GPUS" if step in _FIRST_STEPS else "SLURM_STEP_GPUS"):
            self.listings.add(listing)
