"""Nodes' states from a Prometheus that scrapes dcgm-exporter, for sites that run no monitor."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from msgspec import structs

from fallow.formats.samples.dcgm_exporter import SERIES, Series, device_of, node_of
from fallow.formats.samples.prometheus_api import Matrix, Prometheus
from fallow.model.samples.devices import IDLE_BUSY_PCT, Device
from fallow.model.samples.node_state import FORMAT_VERSION, GpuHolder, GpuState, NodeState
from fallow.present.gpus import IN_USE_MIB
from fallow.present.slurm import QueuedJob

_TIMEOUT_S = 20
# Prometheus scrapes once a minute by default. A longer gap than two scrapes breaks an idle spell.
_LONGEST_GAP_S = 150
_ACTIVITY = {name: scale for name, (metric, scale) in SERIES.items() if metric in ("busy_pct", "engine_pct")}
_MEMORY = {name: scale for name, (metric, scale) in SERIES.items() if metric == "memory_used_mib"}
_GPU_LABELS = "instance, Hostname, hostname, gpu, UUID, uuid, GPU_I_ID"
# DCGM writes a missing value as a huge number.
_MOST_ACTIVITY, _MOST_MIB = 100.5, 2**24


@dataclass
class _Gpu:
    """Times are Unix seconds. It has been idle from `idle_since` to `read`, unless that is None."""

    device: Device
    read: float = 0
    active: float | None = None
    idle_since: float | None = None
    memory_mib: int | None = None
    job_ids: tuple[str, ...] = ()
    is_scraped: bool = False

    def take(self, moment: float, is_active: bool) -> None:
        if is_active:
            self.active, self.idle_since = moment, None
        elif self.idle_since is None or moment - self.read > _LONGEST_GAP_S:
            self.idle_since = moment
        self.read = moment


class ScrapedGpus:
    def __init__(self, url: str) -> None:
        self._server, self._gpus, self._time = Prometheus(url, _TIMEOUT_S), dict[tuple[str, str], _Gpu](), 0.0

    def ask(self) -> None:
        """Takes in the latest scrapes. Raises FallowError."""
        now, is_first = time.time(), not self._gpus
        present = self._query(_any_of([*_ACTIVITY, *_MEMORY]), now)
        readings = defaultdict[tuple[str, str], dict[float, bool]](dict)
        for series in self._query(f"{_any_of(list(_ACTIVITY))}[{_LONGEST_GAP_S}s]", now):
            own, least = readings[self._key(series)], IDLE_BUSY_PCT / _ACTIVITY[series.metric["__name__"]]
            for moment, text in series.values:
                if 0 <= float(text) <= _MOST_ACTIVITY:
                    own[moment] = own.get(moment, False) or float(text) >= least
        for key, own in readings.items():
            for moment in sorted(moment for moment in own if moment > self._gpus[key].read):
                self._gpus[key].take(moment, own[moment])
        self._take_present(present)
        self._time = now
        if is_first:
            self._look_back({series.metric["__name__"] for series in present} & _ACTIVITY.keys(), now)

    def states(self, queue: Sequence[QueuedJob] | None) -> dict[str, NodeState]:
        """Each node that was ever seen. One that is no longer scraped has GPUs whose activity is unknown."""
        running, by_node = defaultdict[str, list[QueuedJob]](list), defaultdict[str, list[_Gpu]](list)
        for job in queue or ():
            for node in job.nodes if job.gpus else ():
                running[node].append(job)
        for (node, _), gpu in sorted(self._gpus.items(), key=lambda item: (item[0][0], item[1].device.index or 0)):
            by_node[node].append(gpu)
        return {
            node: NodeState(FORMAT_VERSION, node, _moment(self._time), tuple(self._states(gpus, running[node])))
            for node, gpus in by_node.items()
        }

    def _states(self, gpus: list[_Gpu], jobs: list[QueuedJob]) -> Iterator[GpuState]:
        for gpu, holders in _with_holders(gpus, jobs):
            device, is_read = gpu.device, gpu.is_scraped and self._time - gpu.read <= _LONGEST_GAP_S
            # One scrape at 0% may have fallen between two kernels.
            is_idle = gpu.idle_since is not None and gpu.idle_since < gpu.read
            yield GpuState(
                *(device.uuid, device.index, device.model, device.card_share, None, gpu.memory_mib, holders),
                activity="unknown" if not is_read else "idle" if is_idle or not gpu.active else "working",
                last_reading=_moment(gpu.read),
                last_active=_moment(gpu.active) if gpu.active else None,
                idle_since=_moment(gpu.idle_since) if gpu.idle_since else None,
            )

    def _take_present(self, present: list[Series]) -> None:
        for gpu in self._gpus.values():
            gpu.is_scraped, gpu.job_ids, gpu.memory_mib = False, (), None
        for series in present:
            gpu, job_id = self._gpus[self._key(series)], series.metric.get("hpc_job")
            gpu.is_scraped = True
            gpu.job_ids += (job_id,) if job_id and job_id not in gpu.job_ids else ()
            if series.value and (scale := _MEMORY.get(series.metric["__name__"])):
                gpu.memory_mib = round(mib) if 0 <= (mib := float(series.value[1]) * scale) <= _MOST_MIB else None

    def _look_back(self, names: set[str], now: float) -> None:
        """Dates the spells that began before the first look: from the last work or gap, and at most a day back."""
        began = dict[tuple[str, str], float]()
        for name in sorted(names):
            seen = f"max by ({_GPU_LABELS}) (max_over_time({name}[{_LONGEST_GAP_S}s]{{}}))"
            works = f"{seen.format('')} >= {IDLE_BUSY_PCT / _ACTIVITY[name]}"
            returns = f"{seen.format('')} unless {seen.format(f' offset {_LONGEST_GAP_S}s')}"
            for series in self._query(f"max_over_time(timestamp(({works}) or ({returns}))[1d:2m])", now):
                if series.value and (key := self._key(series)):
                    began[key] = max(began.get(key, 0), float(series.value[1]))
        for key, gpu in self._gpus.items():
            if gpu.idle_since and not gpu.active:
                gpu.idle_since = min(gpu.idle_since, began.get(key, now - 86_400))

    def _query(self, query: str, now: float) -> list[Series]:
        found = self._server.ask("query", Matrix, {"query": query, "time": now}).result
        return [series for series in found if node_of(series.metric)]

    def _key(self, series: Series) -> tuple[str, str]:
        device = device_of(node := node_of(series.metric), series.metric)
        self._gpus.setdefault((node, device.uuid), _Gpu(device))
        return node, device.uuid


def _with_holders(gpus: list[_Gpu], jobs: list[QueuedJob]) -> Iterator[tuple[_Gpu, tuple[GpuHolder, ...]]]:
    """By the exporter's `hpc_job` label. Without it, a GPU is tied to a job only where no other job could hold it."""
    if not jobs or any(gpu.job_ids for gpu in gpus):
        known = {own: job for job in jobs for own in (job.job_id, job.job_id_raw)}
        yield from ((gpu, tuple(_holder(known[own]) for own in gpu.job_ids if own in known)) for gpu in gpus)
        return
    latest = max(map(_holder, jobs), key=lambda holder: holder.since)
    holders = (latest if len(jobs) == 1 else GpuHolder("job", latest.since, None, None, None),)
    unused = [gpu for gpu in gpus if gpu.idle_since and (gpu.memory_mib or 0) < IN_USE_MIB]
    unfound = sum(job.gpus // len(job.nodes) for job in jobs) - (len(gpus) - len(unused))
    # Some of the unused GPUs are held, but nothing says which. The most recently active give the cautious times.
    held = sorted(unused, key=lambda gpu: -(gpu.idle_since or 0))[: max(0, unfound)]
    for gpu in gpus:
        if gpu in held and len(held) < len(unused):
            yield replace(gpu, device=structs.replace(gpu.device, index=None)), holders
        else:
            yield gpu, holders if gpu in held or gpu not in unused else ()


def _holder(job: QueuedJob) -> GpuHolder:
    return GpuHolder("job", job.since or datetime.now(UTC), job.job_id, job.job_id_raw, job.user)


def _any_of(names: list[str]) -> str:
    return f'{{__name__=~"{"|".join(names)}"}}'


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
