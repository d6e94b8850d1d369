"""What a cluster's jobs did with their CPUs and memory, with or without GPUs."""

from dataclasses import dataclass

import polars as pl

from fallow.analysis.cluster.hours_by_owner import hours_in_period
from fallow.analysis.cluster.stakes import findings_table, stakes_by_user
from fallow.analysis.findings.base import offers_of
from fallow.analysis.findings.facts import fact_batches
from fallow.analysis.findings.host import HAS_HOST_USE, known_mib_a_core
from fallow.analysis.findings.rules import CORE_RULES
from fallow.analysis.findings.sampled import SampledRuns
from fallow.config import Thresholds
from fallow.model.jobs.scope import Scope
from fallow.model.units import HOUR

c = pl.col


@dataclass(frozen=True)
class Cores:
    """docs/output.md describes the fields."""

    core_hours: float
    known_core_hours: float
    spare_core_hours: float
    memory_is_assumed: bool
    findings: pl.DataFrame


def measure_cores(scope: Scope, measured: SampledRuns, limits: Thresholds) -> Cores | None:
    """None if nothing says how much of its CPUs any chosen job used."""
    hours = scope.jobs.select(hours_in_period(scope, "jobs")).to_series()
    sampled = measured.facts.filter(c("cpu_time_s").is_not_null())["record"].drop_nulls()
    is_known = HAS_HOST_USE | pl.int_range(pl.len(), dtype=pl.UInt32).is_in(sampled.implode())
    jobs = scope.jobs.with_columns(node_hours=hours)
    wanted = c("selected") & (c("node_hours") > 0) & is_known
    if not jobs.select(wanted.any()).item():
        return None
    stakes, known_hours = list[pl.DataFrame](), 0.0
    for batch in fact_batches(jobs, measured, scope.cluster, limits, wanted):
        facts = batch.drop_nulls("record")
        facts = facts.with_columns(hours=hours[facts["record"]])
        facts = facts.with_columns(in_period=(c("hours") * HOUR / c("run_s")).clip(upper_bound=1))
        stakes += stakes_by_user(facts, CORE_RULES)
        known_hours += facts.drop_nulls("sure_cores").select((c("hours") * c("cpus")).sum()).item()
    if not known_hours:
        return None
    findings = findings_table(pl.concat(stakes), offers_of(scope.cluster), "core_hours")
    return Cores(
        core_hours=jobs.filter("selected").select((c("node_hours") * c("cpus")).sum()).item(),
        known_core_hours=known_hours,
        # These two never count the same core.
        spare_core_hours=float(findings.filter(c("rule").is_in(("idle_cores", "idle_nodes")))["core_hours"].sum()),
        memory_is_assumed=jobs.head(1).select(known_mib_a_core(scope.cluster)).item() is None,
        findings=findings,
    )
