"""A cluster's hardware."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from typing import Literal

# The unit in which use is counted. "jobs" is the fallback for a log that gives no job sizes.
Resource = Literal["gpus", "cpus", "nodes", "jobs"]
RESOURCE_NOUNS: Mapping[Resource, str] = {"gpus": "GPU", "cpus": "CPU", "nodes": "node", "jobs": "job"}

UNTYPED = ""
# A MIG profile's compute slices, and the profiles of GPUs that have 4 of those: the A30 and the RTX PRO 6000.
MIG_SLICES, OF_FOUR_SLICES = r"([0-9]+)g\.[0-9]+gb", r"(?:^|[^0-9])(?:1g\.6|2g\.12|4g\.24|2g\.48|4g\.96)gb"
MIG_PROFILE = r"(?:^|[^0-9a-z])[0-9]+g\.[0-9]+gb"


def is_mig(gpu_type: str) -> bool:
    return re.search(MIG_PROFILE, gpu_type.lower()) is not None


@cache
def share_of(gpu_type: str) -> float:
    """How much of a GPU one device of this type is: 2/7 for `a100_2g.10gb`, and 1 for a whole one."""
    if not is_mig(gpu_type):
        return 1
    slices = int(re.findall(MIG_SLICES, gpu_type.lower())[0])
    return min(1, slices / (4 if re.search(OF_FOUR_SLICES, gpu_type.lower()) else 7))


def tidy(amount: float) -> float:
    """A sum of shares of GPUs, as an integer if it is whole."""
    return round(amount) if abs(amount - round(amount)) < 1e-6 else amount


@dataclass(frozen=True)
class Node:
    """One node. `gres` counts GPUs and MIG slices by type. None is an unknown amount, which never limits a job."""

    name: str
    cpus: int | None = None
    mem_mib: int | None = None
    gres: Mapping[str, int] = field(default_factory=dict)
    shards: int = 0
    partitions: tuple[str, ...] = ()
    # These only steer jobs, so a change to them is no change of hardware.
    features: tuple[str, ...] = field(default=(), compare=False)
    weight: int = field(default=1, compare=False)

    @property
    def gpus(self) -> int:
        """Whole GPUs: MIG slices do not count."""
        return sum(count for gpu_type, count in self.gres.items() if not is_mig(gpu_type))

    @property
    def kind(self) -> object:
        """A key that is equal for nodes that differ only in name."""
        return self.partitions, tuple(self.gres.items()), self.shards, self.cpus, self.mem_mib

    def amount(self, resource: Resource) -> float:
        """MIG slices count as their share of a GPU."""
        if resource == "gpus":
            return sum(count * share_of(gpu_type) for gpu_type, count in self.gres.items())
        return {"cpus": self.cpus or 0, "nodes": 1, "jobs": 0}[resource]


@dataclass(frozen=True)
class Cluster:
    """A list of `nodes`, or a `pool` of totals if the nodes are unknown. `origin` says where the size came from."""

    origin: Literal["flags", "file", "slurm", "header", "inferred", "generated"]
    nodes: tuple[Node, ...] = ()
    pool: Mapping[Resource, int] = field(default_factory=dict)

    def total(self, resource: Resource) -> float | None:
        return (tidy(sum(node.amount(resource) for node in self.nodes)) or self.pool.get(resource)) or None

    @property
    def whole_gpus(self) -> int:
        return sum(node.gpus for node in self.nodes) or self.pool.get("gpus", 0)

    @property
    def has_mig(self) -> bool:
        return any(is_mig(gpu_type) for node in self.nodes for gpu_type in node.gres)

    @property
    def partitions(self) -> set[str]:
        return {partition for node in self.nodes for partition in node.partitions}

    @property
    def has_real_names(self) -> bool:
        """False if Fallow had to make up the names of nodes."""
        return self.origin != "flags" and not any(re.match(r"kind\d+-\d+$", node.name) for node in self.nodes)

    @property
    def shards_per_gpu(self) -> int | None:
        """The fewest shards per GPU on any node, so that a shard's size is never underestimated."""
        return min((max(1, node.shards // node.gpus) for node in self.nodes if node.shards and node.gpus), default=None)

    def within(self, partitions: tuple[str, ...]) -> "Cluster":
        return replace(self, nodes=tuple(node for node in self.nodes if set(node.partitions) & set(partitions)))

    def scaled(self, factor: float, resource: Resource, need: Mapping[str, float] | None = None) -> "Cluster":
        """This cluster with about `factor` times as many of the nodes that have `resource`, changing at least one.

        Nodes are picked in proportion to their `need`, or else in the present mix. No partition loses its last node.
        """
        listed = [node for kind in by_kind(node for node in self.nodes if node.amount(resource)) for node in kind]
        count = max(1, round(abs(factor - 1) * len(listed))) if listed else 0
        weights = [(need or {}).get(node.name, 0) for node in listed]
        sums = list(accumulate(weights if any(weights) else [1] * len(listed)))
        changed = [listed[bisect(sums, (nth + 0.5) * sums[-1] / count)] for nth in range(count)]
        nodes = list(self.nodes)
        left = Counter(partition for node in listed for partition in (None, *node.partitions))
        for node in changed:
            if factor > 1:
                nodes.append(replace(node, name=f"{node.name}+"))
            elif all(left[partition] > 1 for partition in (None, *node.partitions)):
                left.subtract((None, *node.partitions))
                nodes.remove(node)
        pool = {name: round(total * factor) if name == resource else total for name, total in self.pool.items()}
        return replace(self, nodes=tuple(nodes), pool=pool)


def by_kind(nodes: Iterable[Node]) -> list[list[Node]]:
    kinds: dict[object, list[Node]] = {}
    for node in nodes:
        kinds.setdefault(node.kind, []).append(node)
    return list(kinds.values())
