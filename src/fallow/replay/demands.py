"""Jobs' requests and the cluster's hardware, as the integer matrices that the engine works on."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fallow.model.cluster import UNTYPED, Cluster, Node, Resource, is_mig
from fallow.model.jobs.table import all_take_whole_nodes, has
from fallow.replay.engine.common.layout import Int64s, Layout
from fallow.slurm.features import meets

_UNLIMITED = 2**30
_BATCH_ROWS = 500_000
# Models exclusive nodes. Every node has this many turns: a job takes one, or all if it needs the node to itself.
_TURNS = 2**20
_ASKED = ("nodes", "cpus", "mem_mib", "gpus", "mig_slices", "shards")


@dataclass(frozen=True)
class Demands:
    """The arrays of the engine's `Layout`, for the whole cluster. Jobs with the same request share a shape.

    Nodes with different `island` numbers never serve the same partition, so each island is scheduled on its own. A
    shape that asks for nothing that the cluster counts is `weightless`. A shape queues in a `partition`, whose nodes
    are its row of `members`. `cpu_resource` is the column for CPUs, or 0 if they are not counted.
    """

    shape_of_job: Int64s
    capacity: Int64s
    demand: Int64s
    width: Int64s
    group: Int64s
    allowed: NDArray[np.bool_]
    island: Int64s
    weightless: NDArray[np.bool_]
    partition: Int64s
    members: NDArray[np.bool_]
    cpu_resource: int
    # For each resource, whether a suspended job gives it up.
    lent: tuple[bool, ...] = ()

    def island_of(self, shapes: Int64s, island_of_node: Int64s) -> Int64s:
        island_of_group: Int64s = island_of_node[self.allowed.argmax(axis=1)]
        return island_of_group[self.group[shapes]]

    def too_large(self) -> NDArray[np.bool_]:
        """For each job, whether even the empty cluster lacks room for it."""
        share = -(-self.demand // self.width[:, None])
        hosts = np.zeros(len(share), np.int64)
        kinds, kind_of_node = np.unique(self.capacity, axis=0, return_inverse=True)
        for kind, capacity in enumerate(kinds):
            of_kind = self.allowed[:, kind_of_node.ravel() == kind].sum(axis=1)
            hosts += (share <= capacity).all(axis=1) * of_kind[self.group]
        return ((hosts < self.width) & ~self.weightless)[self.shape_of_job]


def layout_of(capacity: Int64s, demand: Int64s, width: Int64s, group: Int64s, allowed: NDArray[np.bool_]) -> Layout:
    """The arrays in the types and the memory order that an engine takes."""
    return Layout(
        capacity=np.ascontiguousarray(capacity),
        demand=np.ascontiguousarray(demand),
        width=width.astype(np.int32),
        group=group.astype(np.int32),
        allowed=np.ascontiguousarray(allowed, np.uint8),
    )


def has_only_counts(jobs: pl.DataFrame) -> bool:
    """True for a log that gives each job one number of processors or GPUs, which says nothing about nodes."""
    return not has(jobs, "nodes") and not (has(jobs, "cpus") and has(jobs, "gpus"))


def demands_of(jobs: pl.DataFrame, cluster: Cluster, *, pooled: bool) -> Demands:
    return (pool_demands if pooled else node_demands)(jobs, cluster)


def pool_demands(jobs: pl.DataFrame, cluster: Cluster) -> Demands:
    """One pool for jobs with GPUs and one for the others, each a node with a single resource."""
    unit = cluster.shards_per_gpu or 1
    gpus = cluster.whole_gpus
    other: Resource = "cpus" if cluster.total("cpus") and has(jobs, "cpus") else "nodes"
    apart = sum(node.amount(other) for node in cluster.nodes if not node.gpus)
    totals = [gpus * unit, apart or cluster.total(other) or 0]

    def held(resource: Resource) -> pl.Expr:
        whole = max((node.gpus if resource == "gpus" else node.amount(resource) for node in cluster.nodes), default=0)
        rounded_up = pl.when(pl.col("whole_nodes") & (whole > 0) & (pl.col(resource) > 0)).then(pl.col("nodes") * whole)
        return pl.coalesce(pl.max_horizontal(rounded_up, resource), 0)

    gpu_units = held("gpus") * unit + (pl.col("shards").fill_null(0) if cluster.shards_per_gpu else 0)
    on_gpus = (gpu_units > 0) & (gpus > 0)
    counts_other = totals[1] > 0 and (other == "cpus" or "nodes" in cluster.pool or all_take_whole_nodes(jobs))
    asked = jobs.select(
        pool=(~on_gpus).cast(pl.Int64), size=pl.when(on_gpus).then(gpu_units).otherwise(held(other) * counts_other)
    )
    shapes, shape_of_job = distinct_rows(asked)
    size = shapes["size"].to_numpy()
    return Demands(
        shape_of_job,
        capacity=np.array(totals, np.int64)[:, None],
        demand=size[:, None],
        width=np.ones(len(size), np.int64),
        group=shapes["pool"].to_numpy(),
        allowed=np.eye(2, dtype=np.bool_),
        island=np.arange(2),
        weightless=size == 0,
        partition=shapes["pool"].to_numpy(),
        members=np.eye(2, dtype=np.bool_),
        cpu_resource=0,
    )


def node_demands(jobs: pl.DataFrame, cluster: Cluster) -> Demands:
    nodes = cluster.nodes
    sizes = {name: pl.coalesce(*{f"asked_{name}"} & set(jobs.columns), name, 0).alias(name) for name in _ASKED}
    asked = jobs.select(
        pl.col("constraints").fill_null("")
        if any(node.features for node in nodes)
        else pl.lit("").alias("constraints"),
        pl.col("whole_nodes").fill_null(False),
        pl.col("partition").fill_null("") if cluster.partitions else pl.lit("").alias("partition"),
        gpu_type=pl.col("required_gpu_type").fill_null(UNTYPED),
        **sizes | ({} if any(node.mem_mib for node in nodes) else {"mem_mib": pl.lit(0)}),
    )
    shapes, shape_of_job = distinct_rows(asked)
    resources = _resources(shapes, cluster)
    capacity = np.array([amounts for amounts, _ in resources], np.int64).reshape(-1, len(nodes)).T
    demand = np.array([wanted for _, wanted in resources], np.int64).reshape(-1, shapes.height).T
    fewest_nodes = (-(-demand // capacity.max(axis=0, initial=1))).max(axis=1, initial=1)
    width = np.where(shapes["nodes"].to_numpy() > 0, shapes["nodes"].to_numpy(), fewest_nodes)
    whole = shapes["whole_nodes"].to_numpy()
    has_cpus = any(node.cpus for node in nodes)
    scarce = bool(cluster.whole_gpus) + has_cpus
    lent = [has_cpus and nth == scarce - 1 for nth in range(len(resources))]
    weightless = ~demand.any(axis=1) & ~whole
    if whole.any() or not resources:
        capacity = np.column_stack([capacity, np.full(len(nodes), _TURNS)])
        demand = np.column_stack([demand, width * np.where(whole, _TURNS, 1)])
        lent.append(True)

    wants_type = pl.sum_horizontal("gpus", "mig_slices", "shards") > 0
    needs = shapes.select(
        "partition",
        pl.when(wants_type).then("gpu_type").otherwise(pl.lit(UNTYPED)),
        pl.col("shards") > 0,
        "constraints",
    )
    groups, group = distinct_rows(needs)
    members = {listed: _members(listed, nodes) for listed in groups["partition"].unique().sort()}
    allowed = np.array(
        [
            members[listed] & _equipped(gpu_type, shards, cluster) & _featured(constraint, nodes)
            for listed, gpu_type, shards, constraint in groups.iter_rows()
        ]
    )
    for shape in np.flatnonzero(whole):
        # The job holds all of a node, and so at least what the smallest that can host it has.
        hosts = capacity[allowed[group[shape]] & (capacity * width[shape] >= demand[shape]).all(axis=1), :scarce]
        if len(hosts) and hosts.max(initial=0) < _UNLIMITED:
            demand[shape, :scarce] = width[shape] * hosts.min(axis=0)
    island = island_numbers(np.array(list(members.values())))
    return Demands(
        *(shape_of_job, capacity, demand, width, group, allowed, island, weightless),
        partition=shapes["partition"].replace_strict(list(members), range(len(members))).to_numpy(),
        members=np.array(list(members.values())),
        cpu_resource=scarce - 1 if has_cpus else 0,
        lent=tuple(lent),
    )


def island_numbers(members: NDArray[np.bool_]) -> Int64s:
    """Each node's island. `members` has a row for each partition, and partitions that overlap form one island."""
    island = np.arange(members.shape[1])
    for member in members:
        island[np.isin(island, island[member])] = island[member].min()
    return island


def distinct_rows(frame: pl.DataFrame) -> tuple[pl.DataFrame, Int64s]:
    """The distinct rows, and each row's index among them."""
    # In batches, because hashing takes several times the rows' own memory.
    batches = list(frame.iter_slices(_BATCH_ROWS)) or [frame]
    distinct = pl.concat(batch.unique(maintain_order=True) for batch in batches).unique(maintain_order=True)
    numbered = distinct.with_row_index("index")
    index = pl.concat(
        batch.join(numbered, on=frame.columns, how="left", maintain_order="left")["index"] for batch in batches
    )
    return distinct, index.cast(pl.Int64).to_numpy()


def _resources(shapes: pl.DataFrame, cluster: Cluster) -> list[tuple[list[int], Int64s]]:
    """(each node's amount, each shape's demand) for every resource that the cluster counts, the scarcest kind first."""
    nodes = cluster.nodes
    unit = cluster.shards_per_gpu or 1
    gpus = shapes["gpus"] * unit + (shapes["shards"] if cluster.shards_per_gpu else 0)
    resources = [([node.gpus * unit for node in nodes], gpus)] if cluster.whole_gpus else []
    if any(node.cpus for node in nodes):
        resources.append(([node.cpus or _UNLIMITED for node in nodes], shapes["cpus"]))
    if any(node.mem_mib for node in nodes):
        resources.append(([node.mem_mib or _UNLIMITED for node in nodes], shapes["mem_mib"]))
    # A type needs a count of its own only on nodes that mix types. Elsewhere, being on the right node is enough.
    mixed = Counter(gpu_type for node in nodes for gpu_type in node.gres if len(node.gres) > 1 or is_mig(gpu_type))
    for gpu_type in filter(None, mixed):
        wanted = shapes["mig_slices" if is_mig(gpu_type) else "gpus"] * (shapes["gpu_type"] == gpu_type)
        resources.append(([node.gres.get(gpu_type, node.gres.get(UNTYPED, 0)) for node in nodes], wanted))
    return [(amounts, wanted.to_numpy()) for amounts, wanted in resources]


def _members(listed: str, nodes: tuple[Node, ...]) -> NDArray[np.bool_]:
    """The nodes of the listed partitions; all nodes if the cluster has no such partition."""
    partitions = set(listed.split(","))
    members = np.array([not partitions.isdisjoint(node.partitions) for node in nodes])
    return members if members.any() else ~members


def _featured(constraint: str, nodes: tuple[Node, ...]) -> NDArray[np.bool_]:
    """A mask of the nodes that meet the constraint; all nodes if none does, as after a feature was renamed."""
    verdicts = {own: not constraint or meets(constraint, own) for own in {node.features for node in nodes}}
    featured = np.array([verdicts[node.features] for node in nodes])
    return featured if featured.any() else ~featured


def _equipped(gpu_type: str, shards: bool, cluster: Cluster) -> NDArray[np.bool_]:
    """A mask of the nodes with the GPU type and shards. Each is required only if the cluster's description has any."""
    any_type = not gpu_type or not any(name for node in cluster.nodes for name in node.gres)
    any_node = not shards or not cluster.shards_per_gpu
    has_type = [any_type or gpu_type in node.gres or UNTYPED in node.gres for node in cluster.nodes]
    has_shards = [any_node or node.shards > 0 for node in cluster.nodes]
    return np.asarray(np.logical_and(has_type, has_shards))
