"""A cluster's hardware."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

# What use is counted in. "jobs" is the last resort, for a log that gives no sizes.
Resource = Literal["gpus", "cpus", "nodes", "jobs"]
RESOURCE_NOUNS: Mapping[Resource, str] = {"gpus": "GPU", "cpus": "CPU", "nodes": "node", "jobs": "job"}

UNTYPED = ""
MIG_PROFILE = r"(?:^|[^0-9a-z])[0-9]+g\.[0-9]+gb"


def is_mig(gpu_type: str) -> bool:
    return re.search(MIG_PROFILE, gpu_type.lower()) is not None


@dataclass(frozen=True)
class Node:
    """None means unknown, and an unknown amount never holds a job back. `gres` counts GPUs and MIG slices by type."""

    name: str
    cpus: int | None = None
    mem_mib: int | None = None
    gres: Mapping[str, int] = field(default_factory=dict)
    shards: int = 0
    partitions: tuple[str, ...] = ()

    @property
    def gpus(self) -> int:
        """Whole GPUs: MIG slices do not count."""
        return sum(count for gpu_type, count in self.gres.items() if not is_mig(gpu_type))

    def amount(self, resource: Resource) -> int:
        return {"gpus": self.gpus, "cpus": self.cpus or 0, "nodes": 1, "jobs": 0}[resource]


@dataclass(frozen=True)
class Cluster:
    """Either `nodes`, or a `pool` of totals if nothing says how they are divided. `origin` is the size's source."""

    origin: Literal["flags", "file", "slurm", "header", "inferred", "generated"]
    nodes: tuple[Node, ...] = ()
    pool: Mapping[Resource, int] = field(default_factory=dict)

    def total(self, resource: Resource) -> int | None:
        return (sum(node.amount(resource) for node in self.nodes) or self.pool.get(resource)) or None

    @property
    def partitions(self) -> set[str]:
        return {partition for node in self.nodes for partition in node.partitions}

    @property
    def shards_per_gpu(self) -> int | None:
        """The coarsest division in use, so that a shard is never taken for less than it is."""
        return min((max(1, node.shards // node.gpus) for node in self.nodes if node.shards and node.gpus), default=None)

    def within(self, partitions: tuple[str, ...]) -> "Cluster":
        return replace(self, nodes=tuple(node for node in self.nodes if set(node.partitions) & set(partitions)))

    def scaled(self, factor: float, resource: Resource) -> "Cluster":
        """About `factor` times as many of the nodes that have `resource`, in the same mix of kinds."""
        kinds: dict[object, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if node.amount(resource):
                kinds[node.partitions, tuple(node.gres.items()), node.cpus, node.mem_mib].append(node)
        # The n-th of a kind's k nodes comes up at (n + ½) / k, which deals the change out in proportion.
        turns = [((nth + 0.5) / len(kind), node) for kind in kinds.values() for nth, node in enumerate(reversed(kind))]
        changed = [node for _, node in sorted(turns, key=lambda turn: turn[0])][: round(abs(factor - 1) * len(turns))]
        if factor > 1:
            nodes = self.nodes + tuple(replace(node, name=f"{node.name}+") for node in changed)
        else:
            gone = {node.name for node in changed}
            nodes = tuple(node for node in self.nodes if node.name not in gone)
        pool = {name: round(total * factor) if name == resource else total for name, total in self.pool.items()}
        return replace(self, nodes=nodes, pool=pool)
