"""Nodes and partitions from slurm.conf or `scontrol show nodes`."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fallow.formats.cluster.slurm_conf import RECORDS, Entry, conf_entries
from fallow.model.cluster import Node
from fallow.model.errors import InputError
from fallow.model.units import parse_mib
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.tres import parse_gres


def parse_slurm_nodes(text: str, path: Path) -> tuple[Node, ...]:
    nodes: list[Node] = []
    features: dict[str, set[str]] = defaultdict(set)
    node_sets: dict[str, set[str]] = {}
    members: dict[str, str] = {}
    defaults: dict[str, Entry] = {kind: {} for kind in RECORDS}
    for where, kind, entry in conf_entries(text, path):
        if kind not in RECORDS:
            continue
        if entry[kind].upper() == "DEFAULT":
            defaults[kind] |= entry
            continue
        entry = defaults[kind] | entry
        try:
            if kind == "partitionname":
                members[entry[kind]] = entry.get("nodes", "").replace("(null)", "")
                expand_hosts(members[entry[kind]])
            elif kind == "nodeset":
                node_sets[entry[kind]] = {*expand_hosts(entry.get("nodes", "")), *features[entry.get("feature", "")]}
            elif "FUTURE" not in entry.get("state", "").upper():
                names = expand_hosts(entry[kind])
                template = _node(entry)
                nodes += [replace(template, name=name) for name in names]
                for feature in filter(None, (entry.get("features") or entry.get("feature", "")).split(",")):
                    features[feature].update(names)
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
    if not nodes:
        raise InputError(f"{path} describes no nodes. Save them with: scontrol show nodes > nodes.txt")
    node_sets["ALL"] = {node.name for node in nodes}
    hosts = {
        partition: {host for name in expand_hosts(listed) for host in node_sets.get(name, [name])}
        for partition, listed in members.items()
    }
    nodes = [replace(n, partitions=n.partitions or tuple(p for p in hosts if n.name in hosts[p])) for n in nodes]
    # A node in no partition, such as a login node, runs no jobs.
    return tuple([node for node in nodes if node.partitions] or nodes)


def _node(entry: Entry) -> Node:
    def number(*keys: str, default: int = 0) -> int:
        key = next((key for key in keys if key in entry), None)
        if key and not (entry[key].isdecimal() and len(entry[key]) < 10):
            raise ValueError(f"{key}={entry[key]} is not a whole number")
        return int(entry[key]) if key else default

    sockets = number("sockets") or number("boards", default=1) * number("socketsperboard", default=1)
    threads = sockets * number("corespersocket", default=1) * number("threadspercore", default=1)
    set_aside = number("corespeccount") * number("threadspercore", default=1)
    # Slurm's default of 1 MiB means that the site does not schedule memory.
    memory = parse_mib(entry.get("realmemory", "1")) - number("memspeclimit")
    gres, shards = parse_gres(entry.get("gres", ""))
    return Node(
        name="",
        cpus=number("cpuefctv") or (number("cputot", "cpus", "procs") or threads) - set_aside,
        mem_mib=memory if memory > 1 else None,
        gres=gres,
        shards=shards,
        partitions=tuple(filter(None, entry.get("partitions", "").split(","))),
    )
