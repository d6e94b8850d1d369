"""Each GPU's status, from its node's monitor and from Slurm."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Literal

from fallow.model.samples.node_state import GpuState, NodeState
from fallow.present.slurm import SlurmNode
from fallow.slurm.hostlist import short_name

# "held" is by a job, with nothing to measure it. "silent" has a monitor that does not report.
Status = Literal["working", "idle", "held", "free", "down", "silent"]
SILENT_AFTER_S = 60
# A program that has opened a GPU holds more than this.
IN_USE_MIB = 100


@dataclass(frozen=True)
class GpuNow:
    """`idle_s` is how long it has been idle under its present holders, whom `job_ids` and `users` name.

    `has_worked` says whether an idle one has worked for them, and is None if some of that time was not seen.
    """

    node: str
    index: int | None
    gpu_type: str
    status: Status
    idle_s: float | None = None
    job_ids: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    memory_used_mib: int | None = None
    memory_total_mib: int | None = None
    busy_pct: float | None = None
    has_worked: bool | None = None


def gpus_now(
    nodes: Sequence[SlurmNode] | None, states: Mapping[str, NodeState | None], now: datetime
) -> Iterator[GpuNow]:
    """`nodes` is None if Slurm did not answer. A state is None if it cannot be read."""
    if nodes is None:
        for own in filter(None, states.values()):
            yield from (measured(own.node, gpu, is_fresh=_is_fresh(own, now)) for gpu in own.gpus)
        return
    by_short_name = {short_name(name): state for name, state in states.items()}
    for node in nodes:
        is_monitored = node.name in states or short_name(node.name) in by_short_name
        state = states.get(node.name) or by_short_name.get(short_name(node.name))
        if node.is_down:
            yield from (replace(gpu, status="down") for gpu in _as_slurm_has_it(node))
        elif state and state.gpus and _is_fresh(state, now):
            yield from _reconciled(node, [measured(node.name, gpu) for gpu in state.gpus])
        elif is_monitored:
            yield from (
                gpu if gpu.status == "down" else replace(gpu, status="silent") for gpu in _as_slurm_has_it(node)
            )
        else:
            yield from _as_slurm_has_it(node)


def measured(node: str, gpu: GpuState, *, is_fresh: bool = True) -> GpuNow:
    known = partial(GpuNow, node, gpu.index, gpu.model or "", memory_total_mib=gpu.memory_total_mib)
    if not is_fresh:
        return known("silent")
    job_ids = _distinct(holder.job_id or holder.job_id_raw for holder in gpu.holders)
    known = partial(known, job_ids=job_ids, users=_distinct(holder.user for holder in gpu.holders))
    if gpu.activity == "unknown":
        return known("silent")
    known = partial(known, memory_used_mib=gpu.memory_used_mib)
    if gpu.activity == "working" or not gpu.holders:
        return known("working" if gpu.activity == "working" else "free")
    if not (gpu.idle_since and gpu.last_reading):
        return known("silent")
    taken = min(holder.since for holder in gpu.holders)
    idle_s = max(0, (gpu.last_reading - max(gpu.idle_since, taken)).total_seconds())
    has_worked = gpu.last_active is not None and gpu.last_active >= taken
    was_watched = (gpu.idle_since - taken).total_seconds() <= SILENT_AFTER_S
    return known("idle", idle_s=idle_s, has_worked=has_worked if has_worked or was_watched else None)


def _distinct(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, names)))


def _is_fresh(state: NodeState, now: datetime) -> bool:
    """A clock that is far ahead would keep a dead node's last state fresh."""
    return abs((now - state.time).total_seconds()) <= SILENT_AFTER_S


def _as_slurm_has_it(node: SlurmNode) -> Iterator[GpuNow]:
    """Slurm does not number GPUs as the driver does, so these have no index."""
    for gpu_type, count in node.gpus.items():
        for nth in range(count):
            status: Status = "held" if nth < node.held.get(gpu_type, 0) else "down" if node.is_closed else "free"
            yield GpuNow(node.name, None, gpu_type, status)


def _reconciled(node: SlurmNode, gpus: list[GpuNow]) -> Iterator[GpuNow]:
    """No GPU is free that Slurm has given out, and one that the monitor does not see is silent."""
    counts, (sole, *others) = Counter(gpu.status for gpu in gpus), node.gpus
    unclaimed = sum(node.held.values()) - (len(gpus) - counts["free"])
    for gpu in gpus:
        if gpu.status == "free" and unclaimed > 0:
            gpu, unclaimed = replace(gpu, status="held", index=None, memory_used_mib=None), unclaimed - 1
        elif gpu.status == "free" and node.is_closed:
            gpu = replace(gpu, status="down")
        yield gpu if others else replace(gpu, gpu_type=sole)
    yield from [GpuNow(node.name, None, "" if others else sole, "silent")] * (sum(node.gpus.values()) - len(gpus))
