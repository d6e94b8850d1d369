"""The pools that a price balances: each type of GPU, and the nodes without any."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import polars as pl

from fallow.analysis.cluster.use import down_time
from fallow.model.cluster import UNTYPED, Cluster, Node, is_mig
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import ARRIVAL, BEGAN, FIRST_HOST, RAN, STOPPED, WAIT
from fallow.model.steps import Steps, Stretches
from fallow.model.units import HOUR

# No type of GPU has a space in its name.
CPU_POOL = "CPU side"
c = pl.col


@dataclass(frozen=True)
class PoolUse:
    """Shares are of the hours that were not down. `offered_pct` is the work that arrived, and can pass 100.

    `queue_pct` is what waiting jobs asked for on average.
    """

    name: str
    capacity: int
    jobs: int
    duty_pct: float
    offered_pct: float
    queue_pct: float
    mean_wait_s: float | None


def capacities(cluster: Cluster) -> dict[str, int]:
    """Whole GPUs by type, most first, and then the CPUs of nodes that have no GPU."""
    found = Counter[str]({UNTYPED: cluster.pool.get("gpus", 0)})
    for node in cluster.nodes:
        found.update(_amounts(node))
    cpus = found.pop(CPU_POOL, 0)
    return {name: count for name, count in [*found.most_common(), (CPU_POOL, cpus)] if count}


def with_pools(jobs: pl.DataFrame, cluster: Cluster) -> pl.DataFrame:
    """Add each job's `size` and its pool, as `side`. The pool comes from its GPU type, first node or partition.

    It is null for a job on the CPUs of a GPU node, and where it cannot be told.
    """
    types = [name for name in capacities(cluster) if name != CPU_POOL]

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
        pl.lit(types[0]) if len(types) == 1 else placed(lambda node: {*_amounts(node)} - {CPU_POOL}),
    )
    # Unless the log says otherwise, a job without GPUs is assumed to have run on nodes without GPUs.
    cpu_pool = placed(lambda node: {"gpu node" if node.gres else CPU_POOL}).fill_null(CPU_POOL)
    on_cpus = (c("mig_slices").fill_null(0) == 0) & (cpu_pool == CPU_POOL)
    return jobs.with_columns(
        side=pl.when(gpus > 0).then(gpu_pool).when(on_cpus).then(pl.lit(CPU_POOL)),
        size=pl.when(gpus > 0).then(gpus).otherwise("cpus"),
    )


def measure_pools(jobs: pl.DataFrame, scope: Scope) -> list[PoolUse]:
    """Each pool's use, from the jobs of `with_pools`. Everyone's jobs count, whoever the study is about."""
    assert scope.cluster and scope.period
    end, pools = scope.period[1], []
    left_queue = pl.coalesce(BEGAN, c("end").dt.epoch("s"), end)
    arrived = pl.any_horizontal(ARRIVAL.is_between(*span) for span in scope.covers)
    for name, capacity in capacities(scope.cluster).items():
        here = jobs.select("submit", "eligible", "start", "end", "run_s", "size", "side", "never_fits")
        here = here.filter(c("side") == name, RAN | (c("eligible").is_not_null() & ~c("never_fits")))
        down = down_time(scope, partial(_amount, name), end)
        used, queue = Steps.of(here, BEGAN, STOPPED, c("size")), Steps.of(here, ARRIVAL, left_queue, c("size"))
        time = Stretches.of(scope.covers, used, down, queue)
        busy = time.levels(used)
        # A draining node is listed as down while it still runs jobs.
        if up := time.hours(capacity - time.levels(down).clip(max=(capacity - busy).clip(min=0))):
            count, offered_s, wait_s = (
                here.filter(arrived).select(pl.len(), (c("size") * c("run_s")).sum(), wait_s=WAIT.mean()).row(0)
            )
            hours = time.hours(busy), offered_s / HOUR, time.hours(time.levels(queue))
            duty, offered, waiting = (100 * part / up for part in hours)
            pools.append(PoolUse(name, capacity, count, duty, offered, waiting, wait_s))
    return pools


def _amounts(node: Node) -> dict[str, int]:
    whole = {name: count for name, count in node.gres.items() if not is_mig(name)}
    return whole if node.gres else {CPU_POOL: node.cpus or 0}


def _amount(pool: str, node: Node) -> int:
    return _amounts(node).get(pool, 0)


def _sole(pools: set[str]) -> pl.Expr:
    return pl.lit(next(iter(pools)) if len(pools) == 1 else None, pl.String)


def _looked_up(key: pl.Expr, pools: dict[str, set[str]]) -> pl.Expr:
    sole = {name: next(iter(found)) for name, found in pools.items() if len(found) == 1}
    return key.replace_strict(sole, default=None, return_dtype=pl.String) if sole else pl.lit(None, pl.String)
