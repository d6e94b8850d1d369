"""Deciding what a study covers: its jobs, period and cluster, and the resource that use is counted in."""

from datetime import UTC, datetime
from itertools import pairwise

import polars as pl

from fallow.analysis.cluster import inference
from fallow.model.cluster import RESOURCE_NOUNS, Cluster, Resource
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import Span, clipped, settle_coverage
from fallow.model.jobs.history import History
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import ARRIVAL, BEGAN, RUNAWAY, all_take_whole_nodes, has, in_period, owned_by
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.options import Filter
from fallow.model.units import counted, format_duration


def make_scope(history: History, cluster: Cluster | None, where: Filter, resource: Resource | None) -> Scope:
    if history.jobs.is_empty():
        raise InputError(f"{', '.join(history.sources)}: no jobs to study.")
    notices: list[Notice] = []
    jobs = _capping_runaways(history.jobs, notices).filter(in_period(where))
    _check_selection(history.jobs, jobs, where)
    covers = _covered(history, where, notices)
    described = cluster is not None
    # Node lists show which partitions share nodes, so they are read before any job is dropped.
    cluster = inference.with_node_size(cluster, jobs, notices) if cluster else inference.infer_nodes(jobs)
    if where.partitions:
        jobs, cluster = _within_partitions(jobs, cluster, where.partitions, notices)
    if cluster is None and covers:
        cluster = inference.infer_pool(jobs, covers)
    if cluster and not described:
        notices.append(inference.inference_notice(cluster))
    jobs = inference.with_mig_slices_apart(jobs, cluster, notices)
    arrived = pl.lit(True)
    if where.since:
        arrived &= pl.coalesce(ARRIVAL, BEGAN) >= where.since.timestamp()
    if where.until:
        arrived &= pl.coalesce(ARRIVAL, BEGAN) < where.until.timestamp()
    jobs = jobs.with_columns(selected=owned_by(where))
    jobs = jobs.with_columns(counted=pl.col("selected") & arrived.fill_null(True))
    if where.users or where.accounts:
        text = "Figures are for the chosen users and accounts. Other jobs still compete in replays."
        notices.append(Notice("note", text))
    if jobs["cluster"].drop_nulls().n_unique() > 1:
        names = tuple(jobs["cluster"].drop_nulls().unique().sort().head(MAX_EXAMPLES))
        notices.append(Notice("warning", "The jobs come from several clusters, which are treated as one here.", names))
    for kind, names in where.names.items():
        if absent := tuple(name for name in names if not jobs[kind].str.split(",").list.contains(name).any()):
            notices.append(Notice("warning", f"No job in the period belongs to some of the chosen {kind}s.", absent))
    if resource not in (None, "gpus", "cpus", "nodes"):
        raise InputError(f"the resource is gpus, cpus or nodes, not {resource!r}.")
    if resource and not has(jobs, resource):
        raise InputError(f"--resource {resource}: the log does not say how many {RESOURCE_NOUNS[resource]}s jobs had.")
    return Scope(
        jobs,
        history.outages,
        bool(history.snapshots or history.outages.height),
        cluster,
        resource or _main_resource(jobs, cluster),
        covers,
        bool(history.covers or where.since),
        history.traits,
        tuple(notices),
        where.partitions,
    )


def _check_selection(everything: pl.DataFrame, jobs: pl.DataFrame, where: Filter) -> None:
    if jobs.is_empty():
        first = everything.select(pl.coalesce("submit", "start").min()).item()
        last = everything.select(pl.coalesce("end", "submit").max()).item()
        covers = f"covers {first:%Y-%m-%d} to {last:%Y-%m-%d}" if first and last else "has no dates"
        raise InputError(f"no job falls between --since and --until; the log {covers}.")
    if not jobs.select(owned_by(where).any()).item():
        examples = {name: jobs[name].drop_nulls().unique().sort().head(8) for name in where.names}
        seen = "; ".join(f"{name}s include {', '.join(values) or 'none'}" for name, values in examples.items())
        flags = " and ".join(f"--{name}" for name in where.names)
        raise InputError(f"no job matches {flags}. The log's {seen}.")


def _capping_runaways(jobs: pl.DataFrame, notices: list[Notice]) -> pl.DataFrame:
    if not (count := jobs.filter(RUNAWAY).height):
        return jobs
    text = f"{counted(count, 'job')} still ran more than a day past the time limit, and counted only up to it."
    notices.append(Notice("warning", f"{text} `sacctmgr show runawayjobs` mends such records."))
    at_limit = pl.col("start") + pl.duration(seconds="time_limit_s", time_unit="ms")
    return jobs.with_columns(
        run_s=pl.when(RUNAWAY).then("time_limit_s").otherwise("run_s"),
        end=pl.when(RUNAWAY).then(at_limit).otherwise("end"),
    )


def _within_partitions(
    jobs: pl.DataFrame, cluster: Cluster | None, chosen: tuple[str, ...], notices: list[Notice]
) -> tuple[pl.DataFrame, Cluster | None]:
    """The chosen partitions' nodes, and the jobs that could run nowhere else."""
    if cluster is None or not cluster.partitions & set(chosen):
        if cluster:
            text = "The cluster's description does not name the chosen partitions, so all of it is taken to be theirs."
            notices.append(Notice("warning", text))
        return jobs.filter(owned_by(Filter(partitions=chosen))), cluster
    part = cluster.within(chosen)
    outside = {name for node in cluster.nodes if not set(node.partitions) & set(chosen) for name in node.partitions}
    if straddling := sorted(part.partitions & outside):
        text = "Other partitions share some of these nodes. Their jobs are left out, so the nodes look emptier."
        notices.append(Notice("warning", text, tuple(straddling[:MAX_EXAMPLES])))
    return jobs.filter(owned_by(Filter(partitions=(*chosen, *(part.partitions - outside))))), part


def _covered(history: History, where: Filter, notices: list[Notice]) -> tuple[Span, ...]:
    whole = settle_coverage(history.jobs, history.covers, history.estimated_covers)
    covers = clipped(whole, *where.seconds)
    if whole and not covers:
        raise InputError("--since and --until lie outside the period in which the log holds every job. Widen them.")
    if whole and not history.covers and whole[-1][1] > max((end for _, end in history.estimated_covers), default=0):
        text = "The period is the log's whole span. If other jobs ran at its edges, the cluster was fuller."
        notices.append(Notice("note", text))
    if gaps := [(before[1], after[0]) for before, after in pairwise(covers)]:
        missing = format_duration(sum(end - begin for begin, end in gaps))
        dates = [" to ".join(f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d}" for moment in gap) for gap in gaps]
        text = f"The log seems to lack {missing} within its period. That time counts neither as used nor as idle."
        notices.append(Notice("warning", text, tuple(dates[:MAX_EXAMPLES])))
    return covers


def _main_resource(jobs: pl.DataFrame, cluster: Cluster | None) -> Resource:
    """The resource to count use in: GPUs, unless few jobs use them and the cluster's description has none."""
    gpu_jobs = jobs.select((size_in("gpus", cluster) > 0).sum()).item()
    described = cluster is not None and cluster.origin != "inferred"
    if gpu_jobs and cluster and described and cluster.total("gpus"):
        return "gpus"
    if gpu_jobs * 20 >= jobs.height and not (cluster and described and cluster.total("cpus") and has(jobs, "cpus")):
        return "gpus"
    if all_take_whole_nodes(jobs) or (has(jobs, "nodes") and not has(jobs, "cpus")):
        return "nodes"
    return "cpus" if has(jobs, "cpus") else "jobs"
