"""Nodes and partitions from slurm.conf or `scontrol show nodes`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from fallow.formats.cluster.slurm_conf import Entry, conf_entries, whole_number
from fallow.model.cluster import Node
from fallow.model.errors import InputError
from fallow.model.units import parse_mib
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.tres import parse_gres

_MOST_CPUS, _MOST_WEIGHT = 65_535, 2**32 - 2


@dataclass
class _Names:
    """What a partition's `Nodes` can name. Slurm resolves it once the whole file is read."""

    nodes: list[Node] = field(default_factory=list)
    features: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    sets: dict[str, tuple[tuple[str, ...], str]] = field(default_factory=dict)

    def hosts(self, listed: tuple[str, ...]) -> Iterator[str]:
        if [name.upper() for name in listed] == ["ALL"]:
            yield from (node.name for node in self.nodes)
        for name in listed:
            if name in self.sets:
                members, feature = self.sets[name]
                yield from self.hosts(tuple(member for member in members if member not in self.sets))
                yield from self.features[feature]
            else:
                yield from self.features[name[8:-1]] if name.startswith("feature{") else [name]


def parse_slurm_nodes(text: str, path: Path) -> tuple[Node, ...]:
    names, members = _Names(), {}
    defaults: dict[str, Entry] = {"nodename": {}, "partitionname": {}}
    for where, kind, entry in conf_entries(text, path):
        if kind in defaults and entry[kind].upper() == "DEFAULT":
            defaults[kind] |= entry
            continue
        given = (source.get(key) for source in (entry, defaults.get(kind, {})) for key in ("feature", "features"))
        features, entry = next(filter(None, given), ""), defaults.get(kind, {}) | entry
        try:
            if kind == "partitionname":
                members[entry[kind]] = _hosts(entry.get("nodes", ""))
            elif kind == "nodeset":
                names.sets[entry[kind]] = _hosts(entry.get("nodes", "")), features
            elif kind == "nodename" and "FUTURE" not in entry.get("state", "").upper():
                hosts, template = _hosts(entry[kind]), _node(entry)
                features = entry.get("availablefeatures", features).replace("(null)", "")
                offered = tuple(filter(None, features.split(",")))
                names.nodes += [replace(template, name=host, features=offered) for host in hosts]
                for feature in offered:
                    names.features[feature].update(hosts)
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
    if not names.nodes:
        raise InputError(f"{path} describes no nodes. Save them with: scontrol show nodes > nodes.txt")
    partitions = {partition: set(names.hosts(listed)) for partition, listed in members.items()}
    nodes = [
        replace(node, partitions=node.partitions or tuple(name for name, of in partitions.items() if node.name in of))
        for node in sorted(names.nodes, key=_in_slurms_order)
    ]
    # A node in no partition, such as a login node, runs no jobs.
    return tuple([node for node in nodes if node.partitions] or nodes)


def _in_slurms_order(node: Node) -> list[str]:
    """Slurm sorts nodes by name, with numbers as numbers, and prefers neighbours in that order for a job."""
    return [part.rjust(31, "0") if nth % 2 else part + "0" for nth, part in enumerate(re.split("([0-9]+)", node.name))]


def _hosts(text: str) -> tuple[str, ...]:
    hosts = expand_hosts(",".join(text.replace("(null)", "").split()))
    if by_topology := [host for host in hosts if "{" in host and not host.startswith("feature{")]:
        raise ValueError(f"{by_topology[0]} needs the site's topology. Use the output of `scontrol show nodes`")
    return hosts


def _node(entry: Entry) -> Node:
    size = entry.get("realmemory", "1")
    memory = parse_mib(size) if size[-1:].upper() in ("M", "G", "T", "B") else whole_number("RealMemory", size)
    set_aside = whole_number("MemSpecLimit", entry.get("memspeclimit", "0"))
    gres, shards = parse_gres(entry.get("gres", ""))
    return Node(
        name="",
        cpus=_usable_cpus(entry),
        # Slurm's default of 1 MiB means that the site does not schedule memory.
        mem_mib=memory - set_aside * (set_aside < memory) if memory > 1 else None,
        gres=gres,
        shards=shards,
        partitions=tuple(filter(None, entry.get("partitions", "").split(","))),
        weight=_weight(entry.get("weight", "1")),
    )


def _weight(text: str) -> int:
    return (
        _MOST_WEIGHT if text.upper() in ("INFINITE", "UNLIMITED") else min(whole_number("Weight", text), _MOST_WEIGHT)
    )


def _usable_cpus(entry: Mapping[str, str]) -> int:
    """The CPUs that jobs can get, after Slurm has filled in and corrected the layout, and set cores aside."""

    def number(*names: str) -> int | None:
        name = next((name for name in names if name.lower() in entry), None)
        if name and (value := whole_number(name, entry[name.lower()])) > _MOST_CPUS:
            raise ValueError(f"{name}={entry[name.lower()]} is over {_MOST_CPUS:,}")
        return value if name else None

    if effective := number("CPUEfctv"):
        return effective
    boards, cores, threads = (number(name) or 1 for name in ("Boards", "CoresPerSocket", "ThreadsPerCore"))
    cpus, per_board, sockets = number("CPUTot", "CPUs", "Procs"), number("SocketsPerBoard"), number("Sockets")
    if per_board is not None:
        sockets = boards * (per_board or 1)
    elif sockets is None:
        sockets = cpus // (cores * threads) if cpus and not cpus % (cores * threads) else boards
    cores *= (sockets := sockets or 1)
    if not cpus or (cpus not in (sockets, cores) and "cputot" not in entry):
        cpus = cores * threads
    per_core = threads if cpus > cores else 1
    spans = re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", entry.get("cpuspeclist", ""))
    if spans and all(int(last or first) < cpus for first, last in spans):
        special = len({cpu // per_core for first, last in spans for cpu in range(int(first), int(last or first) + 1)})
    else:
        special = count if (count := number("CoreSpecCount") or 0) < cores else 1
    return cpus - special * per_core
