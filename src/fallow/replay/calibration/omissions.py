"""What a replay lacks that bears on this log's jobs: settings that the model does not know, and inputs not given."""

from collections.abc import Iterator
from functools import cache
from typing import Literal

import polars as pl

from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import PREEMPTED, has
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.associations import ROOT, by_key, lineage
from fallow.slurm.features import ACROSS_NODES
from fallow.slurm.site import Unmodelled

c = pl.col
Input = Literal["nodes", "settings", "limits", "down_time", "eligible_times", "features", "preemption"]
_TRAITS = {
    "several nodes": c("nodes") > 1,
    "past the limit": c("run_s") > c("time_limit_s") + 120,
    "heterogeneous": c("job_id").str.contains("+", literal=True),
    "array": c("job_id").str.contains("_", literal=True),
    "several partitions": pl.coalesce("requested_partitions", "partition").str.contains(",", literal=True),
    "reservation": c("reservation").is_not_null(),
    "constraint": c("constraints").is_not_null(),
}


def unmodelled(today: Scenario, scope: Scope) -> tuple[str, ...]:
    """The settings, and the requests of jobs, that the model lacks and that some job of the scope is subject to."""
    jobs, site = scope.jobs, today.site
    tracked = site.lines.get("accountingstoragetres", "").lower()

    def any_job(test: pl.Expr) -> bool:
        return bool(jobs.select(test.any()).item())

    @cache
    def names(of: str) -> set[str]:
        named = jobs.select(c("requested_partitions" if of == "requested" else of).drop_nulls().unique().str.split(","))
        found = set(named.to_series().explode().drop_nulls())
        if of == "account":
            known = by_key(site)
            return {above.account for name in found or {ROOT} for above in lineage(known, name, None)}
        if of == "qos":
            used = (partition.qos for name, partition in site.partitions.items() if name in names("partition"))
            return {name.lower() for name in found} | set(filter(None, used))
        return found | (names("requested") if of == "partition" else set())

    def bears(setting: Unmodelled) -> bool:
        if setting.of == "trait":
            return any_job(_TRAITS[setting.name])
        if setting.of == "tres":
            # A log shows only the TRES that Slurm accounts for.
            held = pl.coalesce("alloc_tres", "req_tres").str.to_lowercase().str.contains(setting.name, literal=True)
            return setting.name not in tracked or any_job(held)
        return setting.of is None or not has(jobs, setting.of) or setting.name in names(setting.of)

    found = [setting.text for setting in site.unmodelled if bears(setting)]
    found += ["heterogeneous jobs, whose parts are replayed apart"] * any_job(_TRAITS["heterogeneous"])
    found += ["counts and brackets in constraints"] * any_job(c("constraints").str.contains(ACROSS_NODES))
    return tuple(dict.fromkeys([*found, *_for_want_of_inputs(today, scope)]))


def absent_inputs(today: Scenario, scope: Scope) -> tuple[Input, ...]:
    site, jobs = today.site, scope.jobs
    ranks_or_caps = site.enforces_limits or site.scheduling.weight_fair_share or site.scheduling.weight_qos
    absent: dict[Input, object] = {
        "nodes": today.cluster.origin in ("inferred", "header"),
        "settings": not site.is_complete,
        "limits": ranks_or_caps and not (site.qos and site.associations),
        "down_time": not scope.knows_outages or lacks_reservations(today, scope),
        "eligible_times": not has(jobs, "eligible"),
        "features": has(jobs, "constraints") and not any(node.features for node in today.cluster.nodes),
        "preemption": today.workload.preempted is None and jobs.select(PREEMPTED.any()).item(),
    }
    return tuple(name for name, is_absent in absent.items() if is_absent)


def lacks_reservations(today: Scenario, scope: Scope) -> bool:
    """Whether the replay lacks some reservation that is listed, or that a job ran in."""
    named = _listed_reservations(scope) | set(scope.jobs["reservation"].drop_nulls().unique())
    return bool(named - {window.name for window in today.reservations})


def _for_want_of_inputs(today: Scenario, scope: Scope) -> Iterator[str]:
    if today.pooled and today.site.preempts_by:
        yield "preemption, which needs the cluster's nodes"
    plugin = today.site.lines.get("preempttype", "").lower()
    if plugin.endswith("qos") and not today.site.qos:
        yield "PreemptType=preempt/qos, which needs the listing of QOS"
    if plugin.endswith("partition_prio") and not today.site.partitions:
        yield "PreemptType=preempt/partition_prio, which needs the partitions"
    if _listed_reservations(scope) - {window.name for window in today.reservations}:
        yield "reservations of single cores, or of unknown nodes"


def _listed_reservations(scope: Scope) -> set[str]:
    begin, end = scope.period or (0, 0)
    return {held.name for held in scope.reservations if held.start < end and held.end > begin and held.cpus}
