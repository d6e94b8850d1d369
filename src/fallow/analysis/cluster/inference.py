"""Estimating a cluster from its log, when nothing describes it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fallow.model.cluster import RESOURCE_NOUNS, UNTYPED, Cluster, Node, Resource, is_mig
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.table import BEGAN, RAN, STOPPED, all_take_whole_nodes, has
from fallow.model.notices import Notice
from fallow.model.steps import Steps, Stretches
from fallow.model.units import counted
from fallow.slurm.hostlist import expand_hosts

# Overlapping records inflate a log's peak. So a pool's size is the level exceeded for this share of the time.
_PEAK_SHARE = 0.01
_ADVICE = (
    "Hardware that the log never shows in use is missed, so the cluster may look fuller than it was. "
    "Give --cluster FILE (from `scontrol show nodes`), or --nodes with --gpus-per-node or --cpus-per-node."
)


def infer_nodes(jobs: pl.DataFrame) -> Cluster | None:
    """The cluster's nodes, inferred from where jobs ran. None unless nearly every job has a node list and a size."""
    ran = jobs.filter(RAN, BEGAN.is_not_null())
    nodes = _nodes_seen(ran) if ran["node_list"].null_count() * 20 < ran.height else ()
    return Cluster("inferred", nodes) if any(node.cpus or node.gres for node in nodes) else None


def infer_pool(jobs: pl.DataFrame, covers: Sequence[Span]) -> Cluster | None:
    pool = _pools(jobs.filter(RAN, BEGAN.is_not_null()), covers)
    return Cluster("inferred", pool=pool) if pool else None


def inference_notice(cluster: Cluster) -> Notice:
    resources: list[Resource] = list(cluster.pool) or ["gpus", "cpus"]
    sizes = " and ".join(counted(total, RESOURCE_NOUNS[name]) for name in resources if (total := cluster.total(name)))
    seen = f"the {counted(len(cluster.nodes), 'node')} that jobs ran on, each at its fullest"
    method = seen if cluster.nodes else "the level of use exceeded 1% of the time"
    return Notice("warning", f"The cluster's size is inferred as {sizes}, from {method}. {_ADVICE}")


def with_mig_slices_apart(jobs: pl.DataFrame, cluster: Cluster | None, notices: list[Notice]) -> pl.DataFrame:
    """Recounts untyped GPUs as MIG slices on nodes that have only slices. The log alone cannot tell them apart."""
    sliced = [node for node in (cluster.nodes if cluster else ()) if any(map(is_mig, node.gres))]
    untyped = (pl.col("gpus") > 0) & pl.col("gpu_type").is_null()
    if not sliced or jobs.filter(untyped).is_empty():
        return jobs
    profiles = {node.name: ",".join(sorted(node.gres)) for node in sliced if not node.gpus}
    if len(profiles) < len(sliced) or not has(jobs, "node_list"):
        text = "The cluster has MIG slices, but the log gives no GPU types, so some slices may count as whole GPUs."
        notices.append(Notice("warning", text))
    on_slices = (untyped & pl.col("node_list").is_in(list(profiles))).fill_null(False)
    profile = pl.col("node_list").replace_strict(profiles, default=None, return_dtype=pl.String)
    return jobs.with_columns(
        gpus=pl.when(on_slices).then(0).otherwise("gpus"),
        mig_slices=pl.when(on_slices).then("gpus").otherwise("mig_slices"),
        gpu_type=pl.when(on_slices).then(profile).otherwise("gpu_type"),
        required_gpu_type=pl.when(on_slices, ~profile.str.contains(",")).then(profile).otherwise("required_gpu_type"),
    )


def with_node_size(cluster: Cluster, jobs: pl.DataFrame, notices: list[Notice]) -> Cluster:
    """Infers GPUs and CPUs per node if only the node count is known. Not needed if all jobs take whole nodes."""
    if not cluster.nodes or cluster.total("gpus") or cluster.total("cpus") or all_take_whole_nodes(jobs):
        return cluster
    if not has(jobs, "nodes"):
        raise InputError("the log has no node counts, so --nodes needs --gpus-per-node or --cpus-per-node.")
    seen = _nodes_seen(jobs.filter(RAN, BEGAN.is_not_null())) if has(jobs, "node_list") else ()
    gpus, cpus = jobs.select((pl.col("gpus", "cpus") / pl.col("nodes")).ceil().max().fill_null(0).cast(pl.Int64)).row(0)
    gpus, cpus = max([gpus, *(node.gpus for node in seen)]), max([cpus, *(node.cpus or 0 for node in seen)])
    if not (gpus or cpus):
        return cluster
    sizes = " and ".join(counted(amount, noun) for amount, noun in ((gpus, "GPU"), (cpus, "CPU")) if amount)
    text = f"A node's size is inferred as {sizes}, the most seen in use on one."
    notices.append(Notice("warning", f"{text} Give --gpus-per-node and --cpus-per-node."))
    gres = {UNTYPED: gpus} if gpus else {}
    return Cluster("inferred", tuple(replace(node, cpus=cpus or None, gres=gres) for node in cluster.nodes))


def _pools(ran: pl.DataFrame, covers: Sequence[Span]) -> dict[Resource, int]:
    sizes: dict[Resource, pl.Expr] = {"gpus": pl.col("gpus"), "cpus": pl.col("cpus")}
    if all_take_whole_nodes(ran) or not (has(ran, "gpus") or has(ran, "cpus")):
        sizes = {"nodes": pl.col("nodes")}
    pools = {}
    for resource, size in sizes.items():
        if largest := ran.select(size.max()).item():
            used = Steps.of(ran, BEGAN, STOPPED, size)
            time = Stretches.of(covers, used)
            usual_peak = np.quantile(time.levels(used), 1 - _PEAK_SHARE, weights=time.lengths, method="inverted_cdf")
            pools[resource] = max(int(usual_peak), largest)
    return pools


def _nodes_seen(ran: pl.DataFrame) -> tuple[Node, ...]:
    """The nodes that jobs ran on, each sized at its peak. Memory is rarely full, so it is left unknown."""
    lists = ran["node_list"].drop_nulls().unique()
    try:
        expanded = pl.Series([list(expand_hosts(listed)) for listed in lists], dtype=pl.List(pl.String))
    except ValueError:
        return ()
    placed = ran.select("node_list", "partition", "gpu_type", "cpus", "gpus", "mig_slices", begin=BEGAN, end=STOPPED)
    hosts = pl.DataFrame({"node_list": lists, "host": expanded, "width": expanded.list.len()})
    placed = placed.join(hosts, on="node_list").drop("node_list").explode("host").drop_nulls("host")
    cpus, gpus = (_peaks(placed, pl.col(name)) for name in ("cpus", "gpus"))
    gres: dict[str, dict[str, int]] = defaultdict(dict)
    typed = placed.filter(~pl.col("gpu_type").str.contains(",", literal=True))
    for (gpu_type,), of_type in sorted(typed.partition_by("gpu_type", as_dict=True).items()):
        for host, peak in _peaks(of_type, pl.col("mig_slices" if is_mig(gpu_type) else "gpus")).items():
            gres[host][gpu_type] = peak
    nodes = []
    by_host = placed.group_by("host").agg(pl.col("partition").drop_nulls().unique().sort())
    for host, partitions in by_host.sort("host").iter_rows():
        whole = [gpu_type for gpu_type in gres[host] if not is_mig(gpu_type)]
        if gpus.get(host) and len(whole) <= 1:
            gres[host][whole[0] if whole else UNTYPED] = gpus[host]
        nodes.append(Node(host, cpus.get(host), None, gres[host], partitions=tuple(partitions)))
    return tuple(nodes)


def _peaks(placed: pl.DataFrame, amount: pl.Expr) -> dict[str, int]:
    """The peak `amount` on each host. A multi-node job's spread is unknown, so it only sets a lower bound."""
    held = placed.with_columns(share=(amount + pl.col("width") - 1) // pl.col("width")).filter(pl.col("share") > 0)
    alone = held.filter(pl.col("width") == 1)
    changes = pl.concat([alone.select("host", t="begin", d="share"), alone.select("host", t="end", d=-pl.col("share"))])
    levels = changes.sort("t", "d").select("host", share=pl.col("d").cum_sum().over("host"))
    return dict(pl.concat([levels, held.select("host", "share")]).group_by("host").max().iter_rows())
