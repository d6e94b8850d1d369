"""GPUs that nobody can use, because one job has taken most of their node's CPUs or memory."""

from collections.abc import Iterable

import polars as pl

from fallow.config import Thresholds
from fallow.model.cluster import Cluster, Node

_SHAPE = {"node_gpus": pl.Int64, "node_cpus": pl.Int64, "node_mem_mib": pl.Int64}
c = pl.col


def with_stranding(jobs: pl.DataFrame, cluster: Cluster | None, limits: Thresholds) -> pl.DataFrame:
    """A job's nodes are taken to be like its first, and to have equal parts of it."""
    nodes = cluster.nodes if cluster and cluster.origin != "inferred" else ()
    first = c("node_list").str.extract_groups(r"^([^\[,]*)(?:\[([0-9]+)[^\]]*\]([^\[,]*))?").struct
    host = pl.concat_str(first[0], first[1], first[2], ignore_nulls=True)
    # Without the node's name, a job with GPUs is placed only if all the nodes that it could have had are alike.
    pool = c("partition") if any(node.partitions for node in nodes) else pl.lit("")
    place = pl.when(host.is_in([node.name for node in nodes])).then(host).when(c("gpus") > 0).then("/" + pool)
    jobs = jobs.with_columns(place=place).join(_shapes(nodes), on="place", how="left", maintain_order="left")
    cpus, memory = (c(own) / c("nodes") / c(f"node_{own}") for own in ("cpus", "mem_mib"))
    share, own_gpus = pl.max_horizontal(cpus, memory).clip(upper_bound=1), c("gpus") / c("nodes")
    served = ((1 - share) * c("node_gpus") * 100 / max(limits.gpu_needs_pct, 1) + 1e-6).floor()
    uses_cards_in_part = pl.sum_horizontal("shards", "mig_slices") > 0
    return jobs.drop("place").with_columns(
        stranded_gpus=pl.when(~uses_cards_in_part).then((c("node_gpus") - own_gpus - served).floor() * c("nodes")),
        stranded_by=pl.when(memory > cpus.fill_null(0)).then(pl.lit("memory")).otherwise(pl.lit("CPUs")),
        node_share_pct=100 * share,
        gpus_a_node=own_gpus,
    )


def _shapes(nodes: Iterable[Node]) -> pl.DataFrame:
    """By a node's name, or by a slash and a partition's."""
    rows = [
        (place, node.gpus, node.cpus or None, node.mem_mib or None)
        for node in nodes
        if node.gpus
        for place in (node.name, *(f"/{name}" for name in node.partitions or [""]))
    ]
    shapes = pl.DataFrame(rows, {"place": pl.String, **_SHAPE}, orient="row").unique()
    return shapes.filter(c("place").is_unique())
