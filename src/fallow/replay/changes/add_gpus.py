"""GPUs of a type added or removed, in nodes like those that have the type today."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import count

from fallow.model.cluster import UNTYPED, Cluster, Node, Resource, by_kind
from fallow.model.errors import InputError
from fallow.model.units import counted, listed
from fallow.replay.changes.base import Change, Sizing, beyond_the_replay, missing_nodes
from fallow.replay.reconfiguring import reconfigured
from fallow.replay.scenario import Scenario
from fallow.slurm.edits import Edit, node_edits, partition_nodes_edits
from fallow.slurm.missing import Missing


@dataclass(frozen=True)
class MoreGpus:
    gpu_type: str
    gpus: int


@dataclass(frozen=True)
class AddGpus(Change):
    """A negative number removes GPUs. A remainder makes one node with fewer GPUs, and its share of the rest."""

    add_gpus: tuple[MoreGpus, ...]

    order = 5
    subject = "more or fewer GPUs"
    kind = "capacity"
    risk = "The lines for new nodes repeat today's. Put in the real names and sizes, and add them to gres.conf."

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return reconfigured(scenario, scenario.site, self._changed(scenario))

    def _changed(self, scenario: Scenario) -> Cluster:
        cluster = scenario.cluster
        for name, gpus in map(astuple, self.add_gpus):
            gpu_type, had = _known_type(name, cluster)
            if had + gpus < 0 or cluster.whole_gpus + gpus <= 0:
                raise InputError(f"--add-gpus cannot remove {_described(name, -gpus)}: the cluster has {had:,}.")
            if not cluster.nodes:
                cluster = replace(cluster, pool={**cluster.pool, "gpus": had + gpus})
            elif gpus > 0:
                taken = {node.name for node in (*cluster.nodes, *scenario.retired)}
                cluster = replace(cluster, nodes=_with_more(cluster.nodes, gpu_type, gpus, taken))
            else:
                cluster = replace(cluster, nodes=_with_fewer(cluster.nodes, gpu_type, -gpus))
        return cluster

    def partitions(self, today: Scenario) -> tuple[str, ...]:
        """Those that get new nodes."""
        old = {node.name for node in today.cluster.nodes}
        return tuple(
            sorted({name for node in self._changed(today).nodes if node.name not in old for name in node.partitions})
        )

    @property
    def name(self) -> str:
        return ", ".join(f"{gpus:+} {name or 'GPUs'}" for name, gpus in map(astuple, self.add_gpus))

    def action(self, resource: Resource) -> str:
        return listed(
            [f"{'remove' if n < 0 else 'add'} {_described(name, abs(n))}" for name, n in map(astuple, self.add_gpus)]
        )

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        return beyond_the_replay(sizing)

    def missing(self, scenario: Scenario) -> list[Missing]:
        return missing_nodes(scenario)

    def edits(self, today: Scenario) -> Iterator[Edit]:
        changed = self._changed(today)
        yield from node_edits(today.cluster, changed)
        yield from partition_nodes_edits(today.site, today.cluster, changed)


def _described(name: str, gpus: int) -> str:
    return counted(gpus, f"{name} GPU".strip())


def _known_type(name: str, cluster: Cluster) -> tuple[str, int]:
    """The cluster's name for the type, and its number of GPUs. A cluster's only type need not be named."""
    counts = sum((Counter(node.gres) for node in cluster.nodes), Counter({UNTYPED: cluster.pool.get("gpus", 0)}))
    if name not in counts and len(counts) == 1 and (name in (UNTYPED, "gpu") or UNTYPED in counts):
        name = next(iter(counts))
    if name not in counts:
        known = f"Its types are {listed(sorted(own or 'gpu' for own in counts))}." if counts else "It has no GPUs."
        raise InputError(f"--add-gpus: {f'the cluster has no GPUs of type {name}' if name else 'name a type'}. {known}")
    return name, counts[name]


def usual_node(nodes: tuple[Node, ...], gpu_type: str) -> Node:
    """The last node of the most common kind that has the type. New nodes copy it."""
    return max(by_kind(node for node in nodes if gpu_type in node.gres), key=len)[-1]


def resized_node(node: Node, gpu_type: str, gpus: int) -> Node:
    share = gpus / sum(node.gres.values())
    cpus, mib = (amount and max(1, round(amount * share)) for amount in (node.cpus, node.mem_mib))
    return replace(node, gres={gpu_type: gpus}, cpus=cpus, mem_mib=mib, shards=round(node.shards * share))


def _with_more(nodes: tuple[Node, ...], gpu_type: str, gpus: int, taken: set[str]) -> tuple[Node, ...]:
    model = usual_node(nodes, gpu_type)
    stem = model.name.rstrip("0123456789")
    digits, each = model.name[len(stem) :], model.gres[gpu_type]
    names = (name for nth in count(int(digits or 0)) if (name := f"{stem}{nth:0{len(digits)}}") not in taken)
    added = [
        replace(resized_node(model, gpu_type, min(each, left)), name=next(names)) for left in range(gpus, 0, -each)
    ]
    at = nodes.index(model) + 1
    return (*nodes[:at], *added, *nodes[at:])


def _with_fewer(nodes: tuple[Node, ...], gpu_type: str, gpus: int) -> tuple[Node, ...]:
    kept = []
    for node in reversed(nodes):
        removed = min(gpus, node.gres.get(gpu_type, 0))
        gres = {name: left for name, own in node.gres.items() if (left := own - removed * (name == gpu_type))}
        gpus -= removed
        kept += [replace(node, gres=gres)] if gres or not removed else []
    return tuple(reversed(kept))
