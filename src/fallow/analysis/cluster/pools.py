"""The pools of a cluster: each type of GPU, and the nodes without any. A price balances them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from fallow.analysis.cluster.availability import measure_levels
from fallow.analysis.cluster.demand import monthly_variation_pct
from fallow.model.cluster import UNTYPED, Cluster, Node, is_mig, share_of
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import ARRIVAL, BEGAN, FIRST_HOST, JOB_COUNT, RAN, WAIT
from fallow.model.steps import Steps
from fallow.model.units import HOUR
from fallow.sharing.mig import may_have_mig

# No type of GPU has a space in its name.
CPU_POOL, MIG_POOL = "CPU side", "MIG slices"
# With more of the GPU-hours than this in no known pool, the pools' figures mislead.
MOST_UNPLACED = 0.05
_PLACING = ("node_list", "reservation", "is_rerun")
c = pl.col


@dataclass(frozen=True)
class PoolUse:
    """Shares are of the hours that were not down. `offered_pct` is the work that arrived, and can pass 100.

    `queue_pct` is what waiting jobs asked for on average. `variation_pct` is how arriving work varies between months.
    """

    name: str
    capacity: int
    jobs: int
    duty_pct: float
    offered_pct: float
    queue_pct: float
    mean_wait_s: float | None
    variation_pct: float | None = None


def capacities(cluster: Cluster) -> dict[str, int]:
    """GPUs by type, most first, and then the CPUs of nodes that have no GPU."""
    found, amounts = defaultdict[str, float](float, {UNTYPED: cluster.pool.get("gpus", 0)}), _amounts_in(cluster)
    for node in cluster.nodes:
        for name, amount in amounts(node).items():
            found[name] += amount
    cpus = found.pop(CPU_POOL, 0)
    ordered = [*sorted(found.items(), key=lambda item: -item[1]), (CPU_POOL, cpus)]
    return {name: max(1, round(count)) for name, count in ordered if count}


def with_pools(jobs: pl.DataFrame, cluster: Cluster) -> pl.DataFrame:
    """Add each job's `size` and its pool, as `side`. The pool comes from its GPU type, first node or partition.

    It is null for a job on the CPUs of a GPU node, and where it cannot be told.
    """
    types, amounts = [name for name in capacities(cluster) if name != CPU_POOL], _amounts_in(cluster)

    def placed(pools_of: Callable[[Node], set[str]]) -> pl.Expr:
        by_host, by_partition, anywhere = {}, defaultdict[str, set[str]](set), set[str]()
        for node in cluster.nodes:
            by_host[node.name] = pools = pools_of(node)
            for seen in (anywhere, *(by_partition[name] for name in node.partitions)):
                seen.update(pools)
        return pl.coalesce(_looked_up(FIRST_HOST, by_host), _looked_up(c("partition"), by_partition), _sole(anywhere))

    gpus = size_in("gpus", cluster).fill_null(0)
    gpu_pool = pl.coalesce(
        pl.when(c("gpu_type").is_in(types)).then("gpu_type"),
        pl.lit(types[0]) if len(types) == 1 else placed(lambda node: {*amounts(node)} - {CPU_POOL}),
    )
    # Unless the log says otherwise, a job without GPUs is assumed to have run on nodes without GPUs.
    cpu_pool = placed(lambda node: {"gpu node" if node.gres else CPU_POOL}).fill_null(CPU_POOL)
    return jobs.with_columns(
        side=pl.when(gpus > 0).then(gpu_pool).when(cpu_pool == CPU_POOL).then(pl.lit(CPU_POOL)),
        size=pl.when(gpus > 0).then(gpus).otherwise("cpus"),
    )


def unplaced_share(jobs: pl.DataFrame) -> float | None:
    """The share of the GPU-hours of `with_pools`' jobs whose type cannot be told. None without any."""
    gpu_hours = (c("gpus") * c("run_s")).fill_null(0)
    unplaced, total = jobs.select(gpu_hours.filter(c("side").is_null()).sum(), total=gpu_hours.sum()).row(0)
    return unplaced / total if total else None


def measure_pools(jobs: pl.DataFrame, scope: Scope) -> list[PoolUse]:
    """Each pool's use, from the jobs of `with_pools`. Everyone's jobs count, whoever the study is about."""
    assert scope.cluster and scope.period
    end, pools, amounts = scope.period[1], [], _amounts_in(scope.cluster)
    left_queue = pl.coalesce(BEGAN, c("end").dt.epoch("s"), end)
    arrived = pl.any_horizontal(ARRIVAL.is_between(*span) for span in scope.covers)
    jobs = jobs.select("submit", "eligible", "start", "end", "run_s", "size", "side", "never_fits", *_PLACING)
    for name, capacity in capacities(scope.cluster).items():
        here = jobs.filter(c("side") == name, RAN | (c("eligible").is_not_null() & ~c("never_fits")))
        queue = Steps.of(here, ARRIVAL, left_queue, c("size"))
        levels = measure_levels(
            replace(scope, jobs=here),
            "cpus" if name == CPU_POOL else "gpus",
            c("size"),
            lambda node, name=name: amounts(node).get(name, 0),  # type: ignore[misc]
            [queue],
        )
        if (up := levels.up_hours) > 1e-9:
            figures = JOB_COUNT, (c("size") * c("run_s")).sum(), WAIT.mean()
            count, offered_s, wait_s = here.filter(arrived).select(figures).row(0)
            hours = levels.time.hours(levels.held), offered_s / HOUR, levels.time.hours(levels.time.levels(queue))
            duty, offered, waiting = (100 * part / up for part in hours)
            variation = monthly_variation_pct(here, scope.covers)
            pools.append(PoolUse(name, capacity, count, duty, offered, waiting, wait_s, variation))
    return pools


def _amounts_in(cluster: Cluster) -> Callable[[Node], dict[str, float]]:
    """What a node has of each pool. MIG slices join the type that they were cut from, where that can be told."""
    whole = {kind for node in cluster.nodes for kind in node.gres if not is_mig(kind)}

    def pool_of(kind: str, node: Node) -> str:
        if not is_mig(kind):
            return kind
        named = {other for other in whole if other and other in kind}
        for parents in (named, whole & node.gres.keys(), set(filter(may_have_mig, whole))):
            if len(parents) == 1:
                return parents.pop()
        return MIG_POOL

    def amounts(node: Node) -> dict[str, float]:
        found = defaultdict[str, float](float)
        for kind, count in node.gres.items():
            found[pool_of(kind, node)] += count * share_of(kind)
        return found or {CPU_POOL: node.cpus or 0}

    return amounts


def _sole(pools: set[str]) -> pl.Expr:
    return pl.lit(next(iter(pools)) if len(pools) == 1 else None, pl.String)


def _looked_up(key: pl.Expr, pools: dict[str, set[str]]) -> pl.Expr:
    sole = {name: next(iter(found)) for name, found in pools.items() if len(found) == 1}
    return key.replace_strict(sole, default=None, return_dtype=pl.String) if sole else pl.lit(None, pl.String)
