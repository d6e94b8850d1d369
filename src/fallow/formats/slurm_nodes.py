"""Nodes and partitions from slurm.conf or `scontrol show nodes`, which share the Key=Value notation."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fallow.formats.files import read_text
from fallow.model.cluster import Node
from fallow.model.errors import InputError
from fallow.model.units import parse_mib
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.tres import parse_gres

MAX_INCLUDE_DEPTH = 10
_PAIR = re.compile(r'(?:^|\s)([A-Za-z_]+)=("[^"]*"|\S*)')
Entry = dict[str, str]


def parse_slurm_nodes(text: str, path: Path) -> tuple[Node, ...]:
    nodes: list[Node] = []
    features: dict[str, set[str]] = defaultdict(set)
    node_sets: dict[str, set[str]] = {}
    members: dict[str, str] = {}
    defaults: dict[str, Entry] = {"nodename": {}, "partitionname": {}, "nodeset": {}}
    for where, kind, entry in _entries(text, path, 0):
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


def _entries(text: str, path: Path, depth: int) -> Iterator[tuple[str, str, Entry]]:
    """(where, kind, lower-case keys) for each node, node set and partition. scontrol indents a record's rest."""
    current: tuple[str, str, Entry] | None = None
    continued = False
    for number, line in enumerate(text.split("\n"), 1):
        # In scontrol's one-line form, a # belongs to the kernel's version and starts no comment.
        line = (line if " CPUTot=" in line else re.sub(r"(?<!\\)#.*", "", line)).rstrip()
        pairs = [(key.lower(), value.strip('"')) for key, value in _PAIR.findall(line.removesuffix("\\"))]
        opens = bool(pairs) and pairs[0][0] in ("nodename", "partitionname", "nodeset") and not continued
        if current and (opens or (line and not continued and not line[0].isspace())):
            yield current
            current = None
        if opens:
            current = f"{path}, line {number}", pairs[0][0], {}
        if current:
            for key, value in pairs:
                current[2].setdefault(key, value)
        elif included := re.match(r"(?i)\s*include\s+(\S+)", line):
            yield from _included(path.parent / included[1].strip('"'), f"{path}, line {number}", depth)
        continued = line.endswith("\\")
    if current:
        yield current


def _included(path: Path, where: str, depth: int) -> Iterator[tuple[str, str, Entry]]:
    if depth >= MAX_INCLUDE_DEPTH:
        raise InputError(f"{where}: Include lines nest more than {MAX_INCLUDE_DEPTH} deep.")
    if not path.is_file():
        raise InputError(f"{where}: the included file {path} is not there. Copy it too, or use `scontrol show nodes`.")
    yield from _entries(read_text(path), path, depth + 1)


def _node(entry: Entry) -> Node:
    def number(*keys: str, default: int = 0) -> int:
        key = next((key for key in keys if key in entry), None)
        if key and not (entry[key].isdecimal() and len(entry[key]) < 10):
            raise ValueError(f"{key}={entry[key]} is not a whole number")
        return int(entry[key]) if key else default

    sockets = number("sockets") or number("boards", default=1) * number("socketsperboard", default=1)
    threads = math.prod((sockets, number("corespersocket", default=1), number("threadspercore", default=1)))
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
