"""What a run needs of its CPUs, nodes and memory, and what it holds beyond that. The job table's columns are enough."""

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.units import HOUR

# The margin over what one run needed, and the least share of a request that a change must save.
ROOM, WORTH_SAVING = 1.5, 0.25
# A mean hides bursts, and Slurm often counts two CPUs to a core. So a job is taken to need twice its mean.
BURSTS = 2
# Slurm reads memory about twice a minute, so a shorter run may have had a peak that it never saw.
LEAST_MEMORY_S = 600
ASSUMED_MIB_A_CORE = 4096
c = pl.col
HAS_HOST_USE = (c("cpu_time_s") > 0) | c("step_memory_mib").is_not_null()
# Slurm loses the CPU time of processes that it kills, and a run that failed does not show what its work needs.
_ENDED_WELL = (c("state") == "COMPLETED") & (c("broken_steps").fill_null(0) == 0)
RECORDED_CORES = pl.when(_ENDED_WELL, c("cpu_time_s") > 0, c("run_s") > 0).then(c("cpu_time_s") / c("run_s"))
_SEEN_LONG = (c("state") == "COMPLETED") & (c("run_s") >= LEAST_MEMORY_S)
_NODES = c("nodes").fill_null(1).clip(lower_bound=1)
_HOURS = c("run_s") / HOUR
_ASKED = {
    name: c("req_tres").str.extract(rf"(?:^|,){name}=(\d+)").cast(pl.Int64, strict=False)
    for name in ("gres/gpu", "node", "cpu")
}
ASKED_CPUS = _ASKED["cpu"]
# A request for a range of nodes is recorded at its smallest.
ASKED_GPUS = _ASKED["gres/gpu"] * (c("nodes") / _ASKED["node"]).ceil().fill_null(1).cast(pl.Int64, strict=False)


def node_memory_mib(peak_mib: pl.Expr) -> pl.Expr:
    """The most that a node needed. `peak_mib` is known where the whole run was measured on all its nodes."""
    measured = pl.max_horizontal(peak_mib, (c("step_memory_mib") / _NODES).ceil().cast(pl.Int64, strict=False))
    return pl.when(peak_mib.is_not_null()).then(measured).when(_SEEN_LONG).then("node_memory_bound_mib")


def busy_nodes(cores: pl.Expr) -> pl.Expr:
    """The most nodes that had work. More CPU time than the steps' nodes can give shows work outside the steps."""
    fits = cores <= 1.05 * c("step_nodes") * c("cpus") / _NODES
    return pl.when(fits).then("step_nodes").otherwise(_NODES)


def idle_node_hours(cores: pl.Expr) -> pl.Expr:
    """In core-hours. This and the next two are null where there is nothing to free."""
    idle = _NODES - busy_nodes(cores)
    return pl.when(idle > 0).then(idle * c("cpus") / _NODES * _HOURS)


def needed_node_cpus(cores: pl.Expr) -> pl.Expr:
    """At least one for each GPU, and the same number for each task."""
    each = pl.max_horizontal((BURSTS * cores / busy_nodes(cores)).ceil(), (c("gpus") / _NODES).ceil(), 1)
    tasks = (c("step_tasks").fill_null(1) / _NODES).ceil()
    return pl.when(cores.is_not_null()).then(tasks * (each / tasks).ceil())


def idle_core_hours(cores: pl.Expr) -> pl.Expr:
    """On the nodes that had work."""
    had, needed = c("cpus") / _NODES, needed_node_cpus(cores)
    return pl.when(needed <= (1 - WORTH_SAVING) * had.ceil()).then((had - needed) * busy_nodes(cores) * _HOURS)


def needed_node_mib(peak_mib: pl.Expr) -> pl.Expr:
    return 1024 * (ROOM * peak_mib / 1024).ceil()


def unused_memory_hours(cores: pl.Expr, peak_mib: pl.Expr, mib_a_core: pl.Expr) -> pl.Expr:
    """Memory counts as the cores whose share of a node's memory it is, beyond the cores that the job needs anyway."""
    had, needed = c("mem_mib") / _NODES, needed_node_mib(peak_mib)
    own_cores = pl.min_horizontal(c("cpus") / _NODES, needed_node_cpus(cores))
    kept = (had / mib_a_core - pl.max_horizontal(needed / mib_a_core, own_cores)).clip(lower_bound=0)
    # A job with whole nodes got their memory unasked, and keeps no further core from anyone.
    is_spare = (
        _ENDED_WELL
        & ~(c("cpus") > 2 * ASKED_CPUS).fill_null(False)
        & (needed > 0)
        & (needed <= (1 - WORTH_SAVING) * had.ceil())
    )
    return pl.when(is_spare).then(kept * _NODES * _HOURS)


def known_mib_a_core(cluster: Cluster | None) -> pl.Expr:
    """The memory for each CPU of a job's partition, or of all nodes. Null if no node is described."""
    nodes = (
        [node for node in cluster.nodes if node.cpus and node.mem_mib]
        if cluster and cluster.origin != "inferred"
        else []
    )
    if not nodes:
        return pl.lit(None, pl.Float64)
    rows = [(name, node.mem_mib, node.cpus) for node in nodes for name in ("", *node.partitions)]
    sums = pl.DataFrame(rows, ["partition", "mem_mib", "cpus"], orient="row").group_by("partition").sum()
    ratios = dict(sums.select("partition", c("mem_mib") / c("cpus")).iter_rows())
    return c("partition").cast(pl.String).replace_strict(ratios, default=ratios[""], return_dtype=pl.Float64)
