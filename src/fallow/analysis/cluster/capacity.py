"""Whether the log and the cluster's stated size can both be true."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.analysis.cluster.availability import node_states
from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.jobs.scope import Scope, size_in
from fallow.model.jobs.table import ARRIVAL, BEGAN, STOPPED, SUSPENDED, has
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.steps import Steps, Stretches
from fallow.model.units import DAY, HOUR, MINUTE, format_duration
from fallow.slurm.hostlist import expand_hosts

# If use exceeds capacity for more than this share of the time, a replay piles up a queue that never existed.
_RUINOUS_SHARE = 0.05
_BRIEF_SHARE = 0.01
_UNUSED_SHARE = 0.2
_JOBS_TO_TELL_UNUSED = 200
_SUSTAINED_S = 14 * DAY


@dataclass(frozen=True)
class CapacityCheck:
    """`contradicted` means that replays on this cluster are suspect."""

    warnings: tuple[Notice, ...]
    contradicted: bool


def check_capacity(scope: Scope) -> CapacityCheck:
    warnings = _unused_nodes(scope)
    contradicted = False
    # The log does not say when a job was suspended, so suspended jobs are left out of the totals below.
    jobs = scope.jobs
    resources: set[Resource] = {scope.resource, "gpus", "cpus"}
    for resource in sorted(resources, key=lambda name: (name != scope.resource, name)):
        capacity = scope.cluster.total(resource) if scope.cluster else None
        if not (capacity and scope.period and has(jobs, resource)):
            continue
        size, noun = pl.when(~SUSPENDED).then(size_in(resource, scope.cluster)), RESOURCE_NOUNS[resource]
        held = Steps.of(jobs, BEGAN, STOPPED, size)
        demand = Steps.of(jobs, ARRIVAL, ARRIVAL + pl.col("run_s"), size)
        sizes = [(begin, cluster.total(resource) or 0) for begin, _, cluster in scope.eras]
        had = Steps(*np.array(sizes, np.float64).T)
        time = Stretches.of(scope.covers, held, demand, had)
        # Without start times, the log does not say what was in use.
        used = time.levels(held) * (time.lengths > 0) * has(jobs, "start")
        over_s, span_s = float(time.lengths[used > time.levels(had) + 1e-6].sum()), float(time.lengths.sum())
        inferred = scope.cluster is not None and scope.cluster.origin == "inferred"
        ruinous = over_s > _RUINOUS_SHARE * span_s
        if ruinous or (over_s >= MINUTE and not inferred):
            in_hours = f"{over_s / HOUR:,.0f} of {span_s / HOUR:,.0f} hours"
            extent = in_hours if over_s >= 2 * HOUR else format_duration(over_s)
            effect = "Replays on this size may be no guide: check it" if ruinous else "Check that size"
            if over_s < _BRIEF_SHARE * span_s:
                effect = "So brief an excess may be a fault in the log"
            limit = "cluster had" if scope.earlier_clusters else f"cluster's {capacity:,.0f}"
            text = f"The log shows more {noun}s in use than the {limit} for {extent}"
            warnings.append(Notice("warning", f"{text} (peak {used.max():,.0f}). {effect}."))
        overall, worst = time.mean(time.levels(demand)), _worst_stretch(demand, *scope.period)
        capacity = max(size for _, size in sizes)
        if round(max(overall, worst) / capacity, 2) > 1:
            when, level = ("the whole period", overall) if overall > capacity else ("the busiest 14 days", worst)
            asked = f"{level / capacity:.0%} of the {capacity:,.0f} {noun}s"
            text = f"Demand is above capacity: over {when}, jobs asked for {asked}."
            warnings.append(Notice("warning", f"{text} No scheduler can then keep the queue short."))
        contradicted |= ruinous
    return CapacityCheck(tuple(warnings), contradicted)


def _unused_nodes(scope: Scope) -> list[Notice]:
    """Warns if many described nodes ran no job. They may be retired, not yet installed, or in a cloud."""
    if not (scope.cluster and scope.capacity) or scope.jobs["node_list"].count() < _JOBS_TO_TELL_UNUSED:
        return []
    try:
        seen = {host for listed in scope.jobs["node_list"].drop_nulls().unique() for host in expand_hosts(listed)}
    except ValueError:
        return []
    names_match = any(node.name in seen for node in scope.cluster.nodes)
    # That a node was down, or had only just come, explains why it ran nothing.
    if scope.period:
        away = node_states(scope).group_by("node").agg((pl.col("end") - pl.col("begin")).sum())
        seen |= set(away.filter(2 * pl.col("end") > scope.period[1] - scope.period[0])["node"])
        seen |= {node.name for node in scope.cluster.nodes} - {node.name for node in scope.eras[0][2].nodes}
    unused = [node for node in scope.cluster.nodes if node.name not in seen]
    share = sum(node.amount(scope.resource) for node in unused) / scope.capacity
    if share < _UNUSED_SHARE or not names_match:
        return []
    text = (
        f"{share:.0%} of the {RESOURCE_NOUNS[scope.resource]}s are on nodes that ran no job in this log, and count "
        "as idle. If those nodes were not there, as cloud nodes often are not, take them out of the description."
    )
    return [Notice("warning", text, tuple(node.name for node in unused[:MAX_EXAMPLES]))]


def _worst_stretch(demand: Steps, begin: int, end: int) -> float:
    """The highest mean over any 14 whole days; 0 in a shorter period."""
    if end - begin < _SUSTAINED_S:
        return 0.0
    daily = demand.means(np.arange(begin, end + 1, DAY, dtype=np.float64))
    return float(np.lib.stride_tricks.sliding_window_view(daily, _SUSTAINED_S // DAY).mean(axis=1).max())
