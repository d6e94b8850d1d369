"""Nodes' states from a Prometheus that scrapes dcgm-exporter, for sites that run no monitor."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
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
    # Each job in its `hpc_job` labels, with when it was first seen there.
    job_ids: dict[str, float] = field(default_factory=dict)
    is_scraped: bool = False

    def take(self, moment: float, is_active: bool) -> None:
        if is_active:
            self.active, self.idle_since = moment, None
        elif self.idle_since is None or moment - self.read > _LONGEST_GAP_S:
            self.idle_since = moment
        self.read = moment


_Held = Iterator[tuple[_Gpu, tuple[GpuHolder, ...]]]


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
        self._time = now
        self._take_present(present)
        # A card that is gone from a node that still reports was replaced, or cut into other MIG instances.
        nodes = {node for (node, _), gpu in self._gpus.items() if gpu.is_scraped}
        self._gpus = {key: gpu for key, gpu in self._gpus.items() if gpu.is_scraped or key[0] not in nodes}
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
        is_labelled, states = any(gpu.job_ids for gpu in self._gpus.values()), {}
        for node, gpus in by_node.items():
            held = _by_label(gpus, running[node]) if is_labelled else _by_count(gpus, running[node])
            # Without labels or Slurm's queue, a GPU that does not work may be free or held.
            own = (self._state(gpu, holders, is_placed=is_labelled or queue is not None) for gpu, holders in held)
            states[node] = NodeState(FORMAT_VERSION, node, _moment(self._time), tuple(own))
        return states

    def _state(self, gpu: _Gpu, holders: tuple[GpuHolder, ...], *, is_placed: bool) -> GpuState:
        device, is_read = gpu.device, gpu.is_scraped and self._time - gpu.read <= _LONGEST_GAP_S
        # One scrape at 0% may have fallen between two kernels.
        is_idle = gpu.idle_since is not None and gpu.idle_since < gpu.read
        works = is_read and not is_idle and gpu.active is not None
        return GpuState(
            *(device.uuid, device.index, device.model, device.card_share, None, gpu.memory_mib, holders),
            activity="working" if works else "idle" if is_read and is_idle and is_placed else "unknown",
            last_reading=_moment(gpu.read),
            last_active=_moment(gpu.active) if gpu.active else None,
            idle_since=_moment(gpu.idle_since) if gpu.idle_since else None,
        )

    def _take_present(self, present: list[Series]) -> None:
        before = {key: gpu.job_ids for key, gpu in self._gpus.items()}
        for gpu in self._gpus.values():
            gpu.is_scraped, gpu.job_ids, gpu.memory_mib = False, {}, None
        for series in present:
            gpu = self._gpus[key := self._key(series)]
            gpu.is_scraped = True
            if job_id := series.metric.get("hpc_job"):
                gpu.job_ids[job_id] = before.get(key, {}).get(job_id, self._time)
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


def _by_label(gpus: list[_Gpu], jobs: list[QueuedJob]) -> _Held:
    """By the exporter's `hpc_job` label. A job that the queue lacks has no user."""
    known = {own: _holder(job) for job in jobs for own in (job.job_id, job.job_id_raw)}
    for gpu in gpus:
        labels = gpu.job_ids.items()
        yield gpu, tuple(known.get(own) or GpuHolder("job", _moment(seen), own, None, None) for own, seen in labels)


def _by_count(gpus: list[_Gpu], jobs: list[QueuedJob]) -> _Held:
    """By how many GPUs Slurm has given out. A GPU is tied to a job only where nobody else could hold it."""
    if not jobs:
        yield from ((gpu, ()) for gpu in gpus)
        return
    latest = max(map(_holder, jobs), key=lambda holder: holder.since)
    unused = [gpu for gpu in gpus if gpu.idle_since and (gpu.memory_mib or 0) < IN_USE_MIB]
    unfound = sum(job.gpus // len(job.nodes) for job in jobs) - (len(gpus) - len(unused))
    holders = (latest if len(jobs) == 1 and unfound >= 0 else GpuHolder("job", latest.since, None, None, None),)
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
