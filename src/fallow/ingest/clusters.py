"""The cluster that the caller describes."""

import math
from pathlib import Path

import polars as pl

from fallow.formats.cluster.description import read_cluster
from fallow.formats.cluster.slurm_nodes import parse_slurm_nodes
from fallow.formats.cluster.snapshots import snapshot_timeline
from fallow.formats.collection import latest_cluster
from fallow.formats.text.files import decode
from fallow.ingest.inputs import Inputs
from fallow.model.cluster import UNTYPED, Cluster, Node
from fallow.model.errors import FallowError
from fallow.model.jobs.history import History
from fallow.model.timeline import ALWAYS, Timeline
from fallow.slurm.commands import installed, run
from fallow.slurm.hostlist import expand_hosts

_NEWEST_LISTS = 200


def stated_cluster(inputs: Inputs, history: History) -> Cluster | None:
    """The cluster from the options, the source, the settings or live Slurm, in that order. None if none has one."""
    options = inputs.cluster
    if options.file is not None:
        return read_cluster(options.file)
    if options.nodes is not None:
        gres = {UNTYPED: options.gpus_per_node} if options.gpus_per_node else {}
        return Cluster(
            "flags", tuple(Node(f"node{n + 1}", options.cpus_per_node, gres=gres) for n in range(options.nodes))
        )
    if history.cluster:
        return history.cluster
    if configured := inputs.settings.cluster:
        return read_cluster(configured)
    return _live_cluster(history.jobs)


def stated_timeline(inputs: Inputs, history: History) -> Timeline[Cluster] | None:
    """The hardware over the period that was asked for. Only a source's own description changes over time."""
    if (latest := stated_cluster(inputs, history)) is not history.cluster or latest is None:
        return Timeline(latest) if latest else None
    since, until = inputs.where.seconds
    eras, newest = [], latest if latest.origin == "slurm" else latest_cluster(history.snapshots, "a snapshot")
    for begin, end, described in history.described.eras((int(since or ALWAYS[0]), math.ceil(until or ALWAYS[1]))):
        if described or not newest or (latest.origin != "slurm" and not history.described.earlier):
            eras.append((end, described or latest))
        else:
            eras += [era[1:] for era in snapshot_timeline(history.snapshots, newest, (begin, end)).eras((begin, end))]
    return Timeline.of(eras)


def needed_to_find_cluster(wanted: pl.Expr) -> pl.Expr:
    """The `wanted` jobs and enough others that `stated_cluster` answers as it would for the whole history."""
    if not installed("scontrol"):
        return wanted
    # Keep the first use of the wanted jobs' node lists too, or one of them could seem to be among the newest.
    lists = pl.col("node_list")
    newest = lists.drop_nulls().unique(maintain_order=True).tail(_NEWEST_LISTS)
    return wanted | (lists.is_first_distinct() & lists.is_in(lists.filter(wanted).append(newest).implode()))


def _live_cluster(jobs: pl.DataFrame) -> Cluster | None:
    """This machine's cluster, but only if the log's jobs ran on it: people also study other sites' logs."""
    lists = jobs["node_list"].drop_nulls().unique(maintain_order=True).tail(_NEWEST_LISTS)
    if lists.is_empty() or not installed("scontrol"):
        return None
    try:
        nodes = parse_slurm_nodes(decode(run(["scontrol", "-a", "show", "nodes"], timeout_s=10)), Path("scontrol"))
        used = {host for listed in lists for host in expand_hosts(listed)}
    except (FallowError, ValueError):
        return None
    return Cluster("slurm", nodes) if len(used & {node.name for node in nodes}) >= 0.9 * len(used) else None
