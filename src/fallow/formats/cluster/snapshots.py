"""A cluster's hardware over time, from collections' lists of nodes and Slurm's record of when they changed."""

from bisect import bisect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from fallow.formats.cluster.reservations import seconds_of
from fallow.formats.cluster.sacctmgr import listed_rows
from fallow.formats.cluster.slurm_nodes import parse_slurm_nodes
from fallow.formats.collection import NODES, SIZES, time_of
from fallow.model.cluster import UNTYPED, Cluster, Node
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import Span
from fallow.model.timeline import Timeline
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.tres import parse_tres

Snapshots = Mapping[str, Mapping[str, str]]
# What tells two listings' hardware apart. The rest, such as load and state, differs every day.
_HARDWARE = r"(?-u:\b)(?:NodeName|CPUTot|CPUEfctv|CoreSpecCount|RealMemory|MemSpecLimit|Gres|Partitions)=\S*|FUTURE"


@dataclass(frozen=True)
class _Size:
    """The nodes that Slurm had from `start` to `end`, and their totals. `devices` are GPUs and MIG slices."""

    start: int
    end: int
    nodes: frozenset[str]
    cpus: int
    devices: int


def snapshot_timeline(snapshots: Snapshots, latest: Cluster, span: Span) -> Timeline[Cluster]:
    """The hardware in `span`. A snapshot holds back to the one before, or to the last change that Slurm recorded."""
    listings, sizes = _Listings(snapshots, latest), _sizes(snapshots)
    edges = {*listings.times, *(edge for size in sizes for edge in (size.start, size.end))}
    starts = [span[0], *sorted(edge for edge in edges if span[0] < edge < span[1])]
    return Timeline.of(zip([*starts[1:], span[1]], (_at(start, listings, sizes) for start in starts), strict=True))


class _Listings:
    """Parses a listing only when it is needed, and equal hardware once: daily imports leave hundreds."""

    def __init__(self, snapshots: Snapshots, latest: Cluster) -> None:
        self._files = {time_of(taken): files for taken, files in snapshots.items() if NODES in files}
        self._latest, self._parsed = latest, dict[str, Cluster]()
        self.times = sorted(self._files)

    def __getitem__(self, nth: int) -> Cluster:
        if nth >= len(self.times) - 1:
            return self._latest
        text = self._files[self.times[nth]][NODES]
        if "NodeName=" not in text:
            return self[nth + 1]
        key = pl.Series([text]).str.extract_all(_HARDWARE).list.join(" ").item()
        if key not in self._parsed:
            self._parsed[key] = Cluster("slurm", parse_slurm_nodes(text, Path(NODES)))
        return self._parsed[key]


def _sizes(snapshots: Snapshots) -> list[_Size]:
    found, utc = {}, ZoneInfo("UTC")
    for taken in sorted(snapshots):
        # The lists of nodes still serve if this record is damaged.
        with suppress(InputError, KeyError, ValueError):
            for _, row in listed_rows(snapshots[taken].get(SIZES, ""), Path(SIZES)):
                start, end = seconds_of(row["start"], utc), min(seconds_of(row["end"], utc), time_of(taken) + 1)
                held, nodes = parse_tres(row["tres"]), frozenset(expand_hosts(row["clusternodes"]))
                found[start] = _Size(start, end, nodes, held.cpus or 0, held.gpus + held.mig_slices)
    return [size for size in found.values() if size.nodes]


def _size_at(moment: int, sizes: list[_Size]) -> _Size | None:
    return next((size for size in reversed(sizes) if size.start <= moment < size.end), None)


def _at(moment: int, listings: _Listings, sizes: list[_Size]) -> Cluster:
    after, size = bisect(listings.times, moment), _size_at(moment, sizes)
    if size is None or after == len(listings.times) or listings.times[after] < size.end:
        return listings[after]
    if after and listings.times[after - 1] >= size.start:
        return listings[after - 1]
    # No snapshot saw these nodes together, so the next one is traced back.
    later, later_size = listings[after].nodes, _size_at(listings.times[after], sizes)
    kept = [node for node in later if node.name in size.nodes]
    if later_size and (retired := size.nodes - later_size.nodes):
        known = [node for node in listings[after - 1].nodes if node.name in retired] if after else []
        added = [node for node in later if node.name not in size.nodes]
        signed = [*((1, node) for node in added), *((-1, node) for node in known)]
        cpus = size.cpus - later_size.cpus + sum(sign * (node.cpus or 0) for sign, node in signed)
        devices = size.devices - later_size.devices + sum(sign * sum(node.gres.values()) for sign, node in signed)
        kept += known + _unlisted(sorted(retired - {node.name for node in known}), cpus, devices)
    return Cluster("slurm", tuple(kept)) if kept else listings[after]


def _unlisted(names: list[str], cpus: int, gpus: int) -> list[Node]:
    """Nodes that left before any snapshot. They share evenly what the cluster's totals lost with them."""
    shares = ((max(0, cpus + nth) // len(names), max(0, gpus + nth) // len(names)) for nth in range(len(names)))
    return [
        Node(name, own_cpus or None, gres={UNTYPED: own_gpus} if own_gpus else {})
        for name, (own_cpus, own_gpus) in zip(names, shares, strict=True)
    ]
