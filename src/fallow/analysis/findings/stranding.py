"""GPUs that nobody can use, because one job has taken most of their node's CPUs or memory."""

from collections.abc import Iterable

import polars as pl

from fallow.config import Thresholds
from fallow.model.cluster import Cluster, Node
from fallow.model.jobs.table import FIRST_HOST
from fallow.slurm.hostlist import hosts_if_valid

_SHAPE = {"node_gpus": pl.Int64, "node_cpus": pl.Int64, "node_mem_mib": pl.Int64}
c = pl.col


def with_stranding(
    jobs: pl.DataFrame, everyone: pl.DataFrame, cluster: Cluster | None, limits: Thresholds
) -> pl.DataFrame:
    """Adds `cramped_gpus`, which a job left without CPUs or memory, and `stranded_gpus`, those of them left free.

    `everyone` has all jobs that could hold them. A job is assumed to be spread evenly over nodes like its first.
    """
    nodes = cluster.nodes if cluster and cluster.origin != "inferred" else ()
    # If a GPU job's node is unknown, its size is used only if all nodes that the job could have had are alike.
    pool = c("partition") if any(node.partitions for node in nodes) else pl.lit("")
    place = pl.when(FIRST_HOST.is_in([n.name for n in nodes])).then(FIRST_HOST).when(c("gpus") > 0).then("/" + pool)
    jobs = jobs.with_columns(place=place).join(_shapes(nodes), on="place", how="left", maintain_order="left")
    cpus, memory = (c(own) / c("nodes") / c(f"node_{own}") for own in ("cpus", "mem_mib"))
    share, own_gpus = pl.max_horizontal(cpus, memory).clip(upper_bound=1), c("gpus") / c("nodes")
    served = ((1 - share) * c("node_gpus") * 100 / max(limits.gpu_needs_pct, 1) + 1e-6).floor()
    uses_gpus_in_part = pl.sum_horizontal("shards", "mig_slices") > 0
    jobs = jobs.drop("place").with_columns(
        cramped_gpus=pl.when(~uses_gpus_in_part).then((c("node_gpus") - own_gpus - served).floor() * c("nodes")),
        stranded_by=pl.when(memory > cpus.fill_null(0)).then(pl.lit("memory")).otherwise(pl.lit("CPUs")),
        node_share_pct=100 * share,
        gpus_a_node=own_gpus,
    )
    suspects = jobs.filter(c("cramped_gpus") > 0).select("record", "start", "run_s", host=FIRST_HOST)
    jobs = jobs.join(_held_gpus(suspects, everyone), on="record", how="left", maintain_order="left")
    free = ((c("node_gpus") - c("held_gpus")) * c("nodes")).round(2).clip(lower_bound=0)
    return jobs.with_columns(stranded_gpus=pl.when(c("cramped_gpus") > 0).then(pl.min_horizontal("cramped_gpus", free)))


def _held_gpus(suspects: pl.DataFrame, everyone: pl.DataFrame) -> pl.DataFrame:
    """The mean number of GPUs that all jobs held on each suspect's host while the suspect ran."""
    hosts = set(suspects["host"].drop_nulls())
    start, rate = c("start").dt.epoch("s"), c("gpus") / c("nodes").fill_null(1)
    first, last = suspects.select(start.min(), last=(start + c("run_s")).max()).row(0)
    runs = everyone.select("node_list", "start", "run_s", "gpus", "nodes").head(everyone.height * bool(hosts))
    runs = runs.filter(c("gpus") > 0, start <= (last or 0), start + c("run_s") >= (first or 0)).drop_nulls("node_list")
    places = [(listed, host) for listed in runs["node_list"].unique() for host in hosts & set(hosts_if_valid(listed))]
    runs = runs.join(pl.DataFrame(places, {"node_list": pl.String, "host": pl.String}, orient="row"), on="node_list")
    edges = {1: start, -1: start + c("run_s")}
    steps = pl.concat(runs.select("host", time=edge, rate=sign * rate) for sign, edge in edges.items()).sort("time")
    # GPU-seconds up to a moment are `rate` times that moment, less `offset`.
    steps = steps.with_columns(c("rate").cum_sum().over("host"), offset=(c("rate") * c("time")).cum_sum().over("host"))
    ends = pl.concat(suspects.with_columns(time=edge, sign=-sign) for sign, edge in edges.items()).drop_nulls()
    ends = ends.sort("time").join_asof(steps, on="time", by="host", check_sortedness=False)
    seconds = (c("sign") * (c("rate") * c("time") - c("offset"))).sum()
    return ends.filter(c("run_s") > 0).group_by("record").agg(held_gpus=seconds / pl.first("run_s"))


def _shapes(nodes: Iterable[Node]) -> pl.DataFrame:
    """Nodes' GPUs, CPUs and memory, keyed by node name, or by `/PARTITION` if that partition's GPU nodes are alike."""
    rows = [
        (place, node.gpus, node.cpus or None, node.mem_mib or None)
        for node in nodes
        if node.gpus
        for place in (node.name, *(f"/{name}" for name in node.partitions or [""]))
    ]
    shapes = pl.DataFrame(rows, {"place": pl.String, **_SHAPE}, orient="row").unique()
    return shapes.filter(c("place").is_unique())
