"""Deciding what a study covers: its jobs, period and cluster, and the resource that use is counted in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise

import polars as pl

from fallow.analysis.cluster import inference
from fallow.analysis.cluster.sound_runs import sound_runs
from fallow.model.cluster import RESOURCE_NOUNS, Cluster, Resource
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import Span, clipped, settle_coverage
from fallow.model.jobs.history import History
from fallow.model.jobs.runs import with_reruns
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import RAN, all_take_whole_nodes, arrived_in, has, in_period, owned_by
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.options import PLURALS, Filter
from fallow.model.timeline import Timeline
from fallow.model.units import counted, format_duration
from fallow.slurm.hostlist import hosts_if_valid


def make_scope(
    history: History, hardware: Timeline[Cluster] | None, asked: Filter, where: Filter, resource: Resource | None
) -> Scope:
    """`where` is the filter that was `asked` for, with its accounts' children."""
    if history.jobs.is_empty():
        raise InputError(f"{', '.join(history.sources)}: no jobs to study.")
    notices: list[Notice] = []
    history = replace(history, jobs=sound_runs(history.jobs, notices.append))
    jobs = history.jobs.filter(in_period(where))
    _check_selection(history.jobs, jobs, where)
    covers = _covered(history, where, notices)
    described = hardware is not None
    # Node lists show which partitions share nodes, so they are read before any job is dropped.
    if hardware:
        hardware = hardware.within((covers[0][0], covers[-1][1])) if covers else Timeline(hardware.latest)
        hardware = replace(hardware, latest=inference.with_node_size(hardware.latest, jobs, notices))
    elif inferred := inference.infer_nodes(jobs):
        hardware = Timeline(inferred)
    if where.partitions:
        jobs, hardware = _within_partitions(jobs, hardware, where.partitions, notices)
    if hardware is None and covers and (pool := inference.infer_pool(jobs, covers)):
        hardware = Timeline(pool)
    cluster = hardware.latest if hardware else None
    if cluster and not described:
        notices.append(inference.inference_notice(cluster))
    jobs = with_reruns(inference.with_mig_slices_apart(jobs, cluster, notices))
    jobs = jobs.with_columns(selected=owned_by(where))
    jobs = jobs.with_columns(counted=pl.col("selected") & arrived_in(where))
    if where.users or where.accounts or where.qos:
        notices.append(Notice("note", "Figures are for the chosen jobs. Other jobs still compete in replays."))
    notices += _unmatched_names(jobs, asked, where)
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
        hardware.earlier if hardware else (),
    )


def _unmatched_names(jobs: pl.DataFrame, asked: Filter, where: Filter) -> Iterator[Notice]:
    """Warns of names that no job has. An account with children need have no job of its own."""
    for kind, names in asked.names.items():
        seen = set(jobs[kind].drop_nulls().unique().str.split(",").explode())
        absent = tuple(name for name in names if name not in seen and not (kind == "qos" and name.lower() in seen))
        if absent and where.names[kind] == names:
            yield Notice("warning", f"No job in the period belongs to some of the chosen {PLURALS[kind]}.", absent)


def _check_selection(everything: pl.DataFrame, jobs: pl.DataFrame, where: Filter) -> None:
    if jobs.is_empty():
        first = everything.select(pl.coalesce("submit", "start").min()).item()
        last = everything.select(pl.coalesce("end", "submit").max()).item()
        covers = f"covers {first:%Y-%m-%d} to {last:%Y-%m-%d}" if first and last else "has no dates"
        raise InputError(f"no job falls between --since and --until; the log {covers}.")
    if not jobs.select(owned_by(where).any()).item():
        examples = {name: jobs[name].drop_nulls().unique().sort().head(8) for name in where.names}
        seen = "; ".join(f"{PLURALS[name]} include {', '.join(values) or 'none'}" for name, values in examples.items())
        flags = " and ".join(f"--{name}" for name in where.names)
        tree = " Child accounts count if the source, or --slurm-config, lists the associations." * bool(where.accounts)
        raise InputError(f"no job matches {flags}. The log's {seen}.{tree}")


def _within_partitions(
    jobs: pl.DataFrame, hardware: Timeline[Cluster] | None, chosen: tuple[str, ...], notices: list[Notice]
) -> tuple[pl.DataFrame, Timeline[Cluster] | None]:
    """The chosen partitions' nodes, and the jobs that ran on them or could run nowhere else."""
    is_own = owned_by(Filter(partitions=chosen))
    if hardware is None:
        return jobs.filter(is_own), None
    cluster = hardware.latest
    if cluster.partitions & set(chosen):
        hardware = hardware.map(lambda whole: whole.within(chosen))
        outside = {
            name for node in cluster.nodes if set(chosen).isdisjoint(node.partitions) for name in node.partitions
        }
        is_own = owned_by(Filter(partitions=(*chosen, *(hardware.latest.partitions - outside))))
        sharing = sorted(hardware.latest.partitions & outside)
    else:
        text = "The cluster's description does not name the chosen partitions, so all of it is taken to be theirs."
        notices.append(Notice("warning", text))
        sharing = []
    nodes = {node.name for *_, part in hardware.eras() for node in part.nodes}
    hosts = {listed: set(hosts_if_valid(listed)) for listed in jobs.filter(~is_own)["node_list"].drop_nulls().unique()}
    is_inside = pl.col("node_list").is_in([listed for listed, own in hosts.items() if own and own <= nodes])
    may_touch = pl.col("node_list").is_in([listed for listed, own in hosts.items() if own & nodes]).fill_null(True)
    kept = is_own | is_inside.fill_null(False)
    if sharing and (
        count := jobs.select((~kept & RAN & may_touch & owned_by(Filter(partitions=tuple(sharing)))).sum()).item()
    ):
        text = f"{counted(count, 'job')} of other partitions may have run partly on these nodes."
        notices.append(
            Notice("warning", f"{text} Without them, the nodes look emptier.", tuple(sharing[:MAX_EXAMPLES]))
        )
    return jobs.filter(kept), hardware


def _covered(history: History, where: Filter, notices: list[Notice]) -> tuple[Span, ...]:
    whole = settle_coverage(history.jobs, history.covers, history.estimated_covers)
    covers = clipped(whole, *where.seconds)
    if whole and not covers:
        raise InputError("--since and --until lie outside the period in which the log holds every job. Widen them.")
    if whole and not history.covers and whole[-1][1] > max((end for _, end in history.estimated_covers), default=0):
        text = "The period is the log's whole span. If other jobs ran at its edges, the cluster was fuller."
        notices.append(Notice("note", text))
    notices += gap_warning(covers, "That time counts neither as used nor as idle.")
    return covers


def gap_warning(covers: Sequence[Span], effect: str) -> Iterator[Notice]:
    if gaps := [(before[1], after[0]) for before, after in pairwise(covers)]:
        missing = format_duration(sum(end - begin for begin, end in gaps))
        dates = [" to ".join(f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d}" for moment in gap) for gap in gaps]
        text = f"The log seems to lack {missing} within its period. {effect}"
        yield Notice("warning", text, tuple(dates[:MAX_EXAMPLES]))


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
