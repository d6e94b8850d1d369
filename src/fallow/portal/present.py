"""One cluster's snapshot, ready to be shown to many viewers."""

from collections import defaultdict
from collections.abc import Callable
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
class Present:
    snapshot: Snapshot

    def at(self, now: datetime) -> "Present":
        """If the portal's own reading has stalled, as on a hung file system, nothing is known to be idle."""
        return self if (now - self.snapshot.time).total_seconds() <= SILENT_AFTER_S else self._silenced

    @cached_property
    def nameless(self) -> tuple[GpuNow, ...]:
        """The GPUs as anyone may see them."""
        return tuple(
            GpuNow(gpu.node, gpu.index, gpu.gpu_type, gpu.status, gpu.idle_s, memory_total_mib=gpu.memory_total_mib)
            for gpu in self.snapshot.gpus
        )

    @cached_property
    def partitions(self) -> tuple[PartitionNow, ...]:
        by_name = defaultdict[str, list[JobNow]](list)
        for job in self.snapshot.jobs:
            by_name[job.partition].append(job)
        return tuple(self._partition(name, jobs) for name, jobs in sorted(by_name.items()))

    @cached_property
    def silent_nodes(self) -> frozenset[str]:
        return frozenset(gpu.node for gpu in self.nameless if gpu.status == "silent")

    def seen_by(self, user: str, may_see: Callable[[JobNow], bool]) -> Snapshot:
        """With only the jobs that the user may see. Other GPUs have no names, and no figures but their idle time."""
        jobs = tuple(filter(may_see, self.snapshot.jobs))
        owners = {own: job.user for job in jobs if job.nodes for own in (job.job_id, job.job_id_raw)}
        users = {user, *owners.values()}
        gpus = (
            _shown(gpu, nameless, user, owners)
            if not users.isdisjoint(gpu.users) or (gpu.job_ids and not gpu.users)
            else nameless
            for gpu, nameless in zip(self.snapshot.gpus, self.nameless, strict=True)
        )
        return replace(self.snapshot, gpus=tuple(gpus), jobs=jobs)

    def _partition(self, name: str, jobs: list[JobNow]) -> PartitionNow:
        waiting = [job for job in jobs if job.state == "PENDING"]
        first = min((job.since for job in waiting if job.since), default=None)
        longest_s = max(0, (self.snapshot.time - first).total_seconds()) if first else None
        running = sum(job.state == "RUNNING" for job in jobs)
        return PartitionNow(name, running, len(waiting), sum(job.gpus for job in waiting), longest_s)

    @cached_property
    def _silenced(self) -> "Present":
        gpus = [GpuNow(gpu.node, gpu.index, gpu.gpu_type, "silent") for gpu in self.snapshot.gpus]
        notice = Notice("warning", "The portal has not been able to read the nodes' states for over a minute.")
        return Present(snapshot_of(self.snapshot.time, "cluster", gpus, None, [notice]))


def _shown(gpu: GpuNow, nameless: GpuNow, user: str, owners: dict[str, str]) -> GpuNow:
    """`owners` has the user of each running job that may be seen. A GPU's only user owns all of its jobs."""
    job_ids = gpu.job_ids if gpu.users == (user,) else tuple(own for own in gpu.job_ids if own in owners)
    users = tuple(name for name in gpu.users if name == user or any(owners.get(own) == name for own in job_ids))
    if (job_ids, users) == (gpu.job_ids, gpu.users):
        return gpu
    # On a shared GPU, the memory in use is others' too.
    return replace(nameless, job_ids=job_ids, users=users)
