"""The cluster that the caller describes."""

from pathlib import Path

import polars as pl

from fallow.config import load_settings
from fallow.formats.clusters import read_cluster
from fallow.formats.files import decode
from fallow.formats.slurm_nodes import parse_slurm_nodes
from fallow.model.cluster import UNTYPED, Cluster, Node
from fallow.model.errors import FallowError, InputError
from fallow.model.history import History
from fallow.model.jobs import has
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions
from fallow.slurm.commands import installed, run
from fallow.slurm.hostlist import expand_hosts


def stated_cluster(options: ClusterOptions, history: History) -> tuple[Cluster | None, list[Notice]]:
    """From the options, the source itself, the settings or live Slurm, in that order. None if none of them says."""
    if options.file is not None:
        return read_cluster(options.file), []
    if options.nodes is not None:
        return _identical_nodes(options.nodes, options, history.jobs)
    if history.cluster:
        return history.cluster, []
    if configured := load_settings().cluster:
        return read_cluster(configured), []
    return _live_cluster(history.jobs), []


def _identical_nodes(count: int, options: ClusterOptions, jobs: pl.DataFrame) -> tuple[Cluster, list[Notice]]:
    gpus, cpus = options.gpus_per_node, options.cpus_per_node
    notices = []
    if gpus is None and cpus is None and not jobs["whole_nodes"].fill_null(False).all():
        if not has(jobs, "nodes"):
            raise InputError("the log has no node counts, so --nodes needs --gpus-per-node or --cpus-per-node.")
        gpus, cpus = jobs.select((pl.col("gpus", "cpus") / pl.col("nodes")).ceil().max().cast(pl.Int64)).row(0)
        sizes = " and ".join(f"{amount} {noun}" for amount, noun in ((gpus, "GPUs"), (cpus, "CPUs")) if amount)
        if sizes:
            text = f"A node's size is inferred as {sizes}, the most that a job had on one. "
            notices.append(Notice("warning", text + "Give --gpus-per-node and --cpus-per-node."))
    nodes = tuple(Node(f"node{nth + 1}", cpus, gres={UNTYPED: gpus} if gpus else {}) for nth in range(count))
    return Cluster("flags", nodes), notices


def _live_cluster(jobs: pl.DataFrame) -> Cluster | None:
    """This machine's cluster, if the log's jobs ran on it: people also study other sites' logs."""
    lists = jobs["node_list"].drop_nulls().unique(maintain_order=True).tail(200)
    if lists.is_empty() or not installed("scontrol"):
        return None
    try:
        nodes = parse_slurm_nodes(decode(run(["scontrol", "-a", "show", "nodes"], timeout_s=10)), Path("scontrol"))
        used = {host for listed in lists for host in expand_hosts(listed)}
    except (FallowError, ValueError):
        return None
    return Cluster("slurm", nodes) if len(used & {node.name for node in nodes}) >= 0.9 * len(used) else None
