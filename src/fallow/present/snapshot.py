"""The cluster or this machine at one moment. docs/output.md describes the fields."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from fallow.model.notices import Notice
from fallow.present.gpus import GpuNow
from fallow.present.slurm import QueuedJob


@dataclass(frozen=True)
class TypeNow:
    gpu_type: str
    gpus: int
    working: int = 0
    idle: int = 0
    held: int = 0
    free: int = 0
    down: int = 0
    silent: int = 0


@dataclass(frozen=True)
class JobNow(QueuedJob):
    """`idle_s` is how long all of its `idle_gpus` have been idle. The counts are None if no GPU of it is measured."""

    working_gpus: int | None = None
    idle_gpus: int | None = None
    idle_s: float | None = None


@dataclass(frozen=True)
class Snapshot:
    """`by_gpu_type` and the queue's counts are of the whole cluster, whichever `gpus` and `jobs` are chosen."""

    time: datetime
    of: Literal["cluster", "machine"]
    by_gpu_type: tuple[TypeNow, ...]
    gpus: tuple[GpuNow, ...]
    jobs: tuple[JobNow, ...] = ()
    running_jobs: int | None = None
    waiting_jobs: int | None = None
    notices: tuple[Notice, ...] = ()

    def only(self, job_id: str | None, users: Sequence[str]) -> "Snapshot":
        """One job, with all its tasks if it is an array, or some users' jobs, and the GPUs that they hold."""

        def is_chosen(ids: Iterable[str], owners: Iterable[str]) -> bool:
            has_id = job_id is None or any(job_id in (own, own.partition("_")[0], own.partition("+")[0]) for own in ids)
            return has_id and (not users or not set(users).isdisjoint(owners))

        jobs = tuple(job for job in self.jobs if is_chosen((job.job_id, job.job_id_raw), [job.user]))
        ids = {own for job in jobs for own in (job.job_id, job.job_id_raw)}
        gpus = (gpu for gpu in self.gpus if ids.intersection(gpu.job_ids) or is_chosen(gpu.job_ids, gpu.users))
        return replace(self, gpus=tuple(gpus), jobs=jobs)


def snapshot_of(
    time: datetime,
    of: Literal["cluster", "machine"],
    gpus: Sequence[GpuNow],
    queue: Sequence[QueuedJob] | None = None,
    notices: Iterable[Notice] = (),
) -> Snapshot:
    statuses, held = defaultdict[str, Counter[str]](Counter), defaultdict[str, list[GpuNow]](list)
    for gpu in gpus:
        statuses[gpu.gpu_type][gpu.status] += 1
        for job_id in gpu.job_ids:
            held[job_id].append(gpu)
    types = tuple(TypeNow(name, counts.total(), **counts) for name, counts in sorted(statuses.items()))
    # A waiting array has the raw id that its last task will run under.
    jobs = tuple(_with_use(job, held[job.job_id] or held[job.job_id_raw] if job.nodes else []) for job in queue or ())
    states = Counter(job.state for job in jobs)
    running, waiting = (None if queue is None else states[state] for state in ("RUNNING", "PENDING"))
    return Snapshot(time, of, types, tuple(gpus), jobs, running, waiting, tuple(notices))


def _with_use(job: QueuedJob, gpus: Sequence[GpuNow]) -> JobNow:
    idle_s = [gpu.idle_s for gpu in gpus if gpu.idle_s is not None]
    working = sum(gpu.status == "working" for gpu in gpus)
    if not (idle_s or working):
        return JobNow(**vars(job))
    return JobNow(**vars(job), working_gpus=working, idle_gpus=len(idle_s), idle_s=min(idle_s, default=None))
