"""One cluster's snapshot, ready to be shown to many viewers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from fallow.model.notices import Notice
from fallow.present.gpus import SILENT_AFTER_S, GpuNow
from fallow.present.snapshot import JobNow, Snapshot, snapshot_of


@dataclass(frozen=True)
class PartitionNow:
    partition: str
    running_jobs: int
    waiting_jobs: int
    waiting_gpus: int
    longest_wait_s: float | None


@dataclass(frozen=True, eq=False)
class Overview:
    """What anyone may see. It names no user, account or job."""

    gpus: tuple[GpuNow, ...]
    partitions: tuple[PartitionNow, ...]
    silent_nodes: frozenset[str]


class Present:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, by_partition = snapshot, defaultdict[str, list[JobNow]](list)
        # Places in the snapshot's jobs and GPUs, by ("user", NAME), ("account", NAME) or ("job", ID).
        self._jobs, self._gpus = (defaultdict[tuple[str, str | None], list[int]](list) for _ in range(2))
        for nth, job in enumerate(snapshot.jobs):
            by_partition[job.partition].append(job)
            self._jobs["user", job.user].append(nth)
            self._jobs["account", job.account].append(nth)
        for nth, gpu in enumerate(snapshot.gpus):
            for key in (*(("user", name) for name in gpu.users), *(("job", own) for own in gpu.job_ids)):
                self._gpus[key].append(nth)
        self.overview = Overview(
            tuple(map(_nameless, snapshot.gpus)),
            tuple(_partition(name, jobs, snapshot.time) for name, jobs in sorted(by_partition.items())),
            frozenset(gpu.node for gpu in snapshot.gpus if gpu.status == "silent"),
        )

    def at(self, now: datetime) -> "Present":
        """If the portal's own reading has stalled, as on a hung file system, nothing is known to be idle."""
        return self if (now - self.snapshot.time).total_seconds() <= SILENT_AFTER_S else self._silenced

    def seen_by(self, user: str, accounts: Iterable[str]) -> Snapshot:
        """With only the user's and the accounts' jobs. Other GPUs are as in the overview."""
        keys = [("user", user), *(("account", name) for name in accounts)]
        jobs = tuple(self.snapshot.jobs[nth] for nth in sorted({n for key in keys for n in self._jobs.get(key, ())}))
        owners = {own: job.user for job in jobs if job.nodes for own in (job.job_id, job.job_id_raw)}
        gpus = list(self.overview.gpus)
        for key in (("user", user), *(("job", own) for own in owners)):
            for nth in self._gpus.get(key, ()):
                gpus[nth] = _shown(self.snapshot.gpus[nth], user, owners)
        return replace(self.snapshot, gpus=tuple(gpus), jobs=jobs)

    @cached_property
    def _silenced(self) -> "Present":
        gpus = [GpuNow(gpu.node, gpu.index, gpu.gpu_type, "silent") for gpu in self.snapshot.gpus]
        notice = Notice("warning", "The portal has not been able to read the nodes' states for over a minute.")
        return Present(snapshot_of(self.snapshot.time, "cluster", gpus, None, [notice]))


def _nameless(gpu: GpuNow) -> GpuNow:
    return GpuNow(gpu.node, gpu.index, gpu.gpu_type, gpu.status, gpu.idle_s, memory_total_mib=gpu.memory_total_mib)


def _partition(name: str, jobs: list[JobNow], now: datetime) -> PartitionNow:
    waiting = [job for job in jobs if job.state == "PENDING"]
    first = min((job.since for job in waiting if job.since), default=None)
    longest_s = max(0, (now - first).total_seconds()) if first else None
    running = sum(job.state == "RUNNING" for job in jobs)
    return PartitionNow(name, running, len(waiting), sum(job.gpus for job in waiting), longest_s)


def _shown(gpu: GpuNow, user: str, owners: dict[str, str]) -> GpuNow:
    """`owners` has the user of each running job that may be seen. A GPU's only user owns all of its jobs."""
    job_ids = gpu.job_ids if gpu.users == (user,) else tuple(own for own in gpu.job_ids if own in owners)
    users = tuple(name for name in gpu.users if name == user or any(owners.get(own) == name for own in job_ids))
    if (job_ids, users) == (gpu.job_ids, gpu.users):
        return gpu
    # On a shared GPU, the memory in use is others' too.
    return replace(_nameless(gpu), job_ids=job_ids, users=users)
