"""Edits to a site's configuration, each with the edit that undoes it."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from fallow.model.cluster import Cluster, Node
from fallow.slurm.hostlist import fold_hosts
from fallow.slurm.site import Partition, Site

_Description = tuple[tuple[str, str], ...]


class Edit(NamedTuple):
    """A line for slurm.conf or for Fallow's settings, or a command for sacctmgr. An empty `undo` needs none."""

    of: Literal["slurm.conf", "sacctmgr", "settings"]
    do: str
    undo: str


def assignment(key: str, value: str) -> str:
    return f"{key}={value}" if re.fullmatch(r"\S+", value) else f'{key}="{value}"'


def set_setting(key: str, old: str, new: str) -> Edit:
    def line(value: str) -> str:
        return assignment(key, value) if value else f"# Remove the setting {key}"

    return Edit("slurm.conf", line(new), line(old))


def set_in_record(record: str, key: str, old: str, new: str) -> Edit:
    """A comment, because a second line for the same node or partition would not add to the first."""

    def line(value: str) -> str:
        return f"# On the line of {record}, " + (f"set {assignment(key, value)}" if value else f"remove {key}")

    return Edit("slurm.conf", line(new), line(old))


def add_record(record: str, values: Mapping[str, str]) -> Edit:
    line = " ".join([record, *(assignment(key, value) for key, value in values.items() if value)])
    return Edit("slurm.conf", line, f"# Remove {record}, once it has no jobs")


def remove_record(record: str) -> Edit:
    """Fallow may not know all of the record's line, so the undo refers to the operator's copy."""
    return Edit("slurm.conf", f"# Remove {record}, once it has no jobs", f"# Put back {record} from slurm.conf.before")


def modify(entity: str, where: Mapping[str, str], do: str, undo: str | None) -> Edit:
    head = ["sacctmgr", "-i", "modify", entity, "where", *(f"{key}={name}" for key, name in where.items()), "set"]
    return Edit("sacctmgr", shlex.join([*head, do]), shlex.join([*head, undo]) if undo else "")


def add_qos(name: str, *settings: str) -> Edit:
    """Deleting a QOS would harm the jobs that have it, and one that nobody uses does no harm."""
    return Edit("sacctmgr", shlex.join(["sacctmgr", "-i", "add", "qos", name, *settings]), "")


def node_edits(old: Cluster, new: Cluster) -> Iterator[Edit]:
    """The nodes that were added, removed or resized."""
    before, after = ({node.name: _described(node) for node in own.nodes} for own in (old, new))
    groups: dict[tuple[_Description | None, ...], list[str]] = {}
    for name in before | after:
        groups.setdefault((before.get(name), after.get(name)), []).append(name)
    for (was, now), names in groups.items():
        record = f"NodeName={fold_hosts(names)}"
        if was and now:
            yield from (set_in_record(record, key, a, b) for (key, a), (_, b) in zip(was, now, strict=True) if a != b)
        else:
            yield add_record(record, dict(now)) if now else remove_record(record)


def partition_nodes_edits(site: Site, old: Cluster, new: Cluster) -> Iterator[Edit]:
    """New lists of nodes for today's partitions."""
    for name in sorted(old.partitions):
        was, now = (fold_hosts(node.name for node in own.within((name,)).nodes) for own in (old, new))
        given = site.partitions.get(name, Partition()).lines.get("nodes", was)
        if was != now:
            yield set_in_record(f"PartitionName={name}", "Nodes", given, now)


def _described(node: Node) -> _Description:
    gres = [":".join(filter(None, ("gpu", gpu_type, str(count)))) for gpu_type, count in node.gres.items()]
    values = {
        "CPUs": node.cpus,
        "RealMemory": node.mem_mib,
        "Gres": ",".join(gres + [f"shard:{node.shards}"] * bool(node.shards)),
        "Features": ",".join(node.features),
        "Weight": node.weight != 1 and str(node.weight),
    }
    return tuple((key, str(value or "")) for key, value in values.items())
