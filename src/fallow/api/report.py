"""Assembling the parts of a report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import polars as pl

from fallow.analysis.cluster.anonymize import (
    all_aliases,
    anonymized,
    filter_without_names,
    settings_without_names,
    without_names,
)
from fallow.analysis.cluster.capacity import check_capacity
from fallow.analysis.cluster.cores import measure_cores
from fallow.analysis.cluster.efficiency import Efficiency, measure_efficiency, unrecorded_runs
from fallow.analysis.cluster.hours_by_owner import by_outcome, by_owner, measure_lost
from fallow.analysis.cluster.missing_data import left_out_of_record
from fallow.analysis.cluster.partitions import FULLNESS, measure_partitions
from fallow.analysis.cluster.pools import CPU_POOL
from fallow.analysis.cluster.preemption import measure_preemptible
from fallow.analysis.cluster.time_limits import measure_limits
from fallow.analysis.cluster.use import measure_use
from fallow.analysis.cluster.waits import measure_waits
from fallow.analysis.findings.sampled import SampledRuns
from fallow.analysis.job.gpu_needs import with_needs
from fallow.analysis.job.run_use import with_run_use
from fallow.analysis.mpi.waits import measure_mpi_waits
from fallow.analysis.samples.measured import Measured
from fallow.api.baseline import as_policy, baseline_for_search
from fallow.api.inputs import read_history, scope_of
from fallow.api.measurements import measured_if_readable
from fallow.demo.cluster import SITE, generate_history
from fallow.demo.samples import generate_measurements
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.site import stated_site
from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import JOB_COUNT, has
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, WorkerOptions
from fallow.model.progress import report_progress
from fallow.pricing.advice import Pricing
from fallow.pricing.anonymize import renamed, without_lines
from fallow.pricing.options import PriceOptions
from fallow.pricing.study import PriceStudy
from fallow.recommend.comparison import Comparison, compare_changes
from fallow.recommend.evaluation.delivery import Delivery, measure_delivery
from fallow.recommend.evaluation.effort import QUICK
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.plan import Plan, make_plan
from fallow.replay.policies import Policy
from fallow.replay.prediction import REFRESH_S
from fallow.replay.workload import NotReplayableError
from fallow.report.cluster.study import Study
from fallow.report.render.page import render_page
from fallow.slurm.site import Site
from fallow.system.files import write_text
from fallow.workers.opening import open_pool

_Measure = Callable[[Callable[[Notice], None]], SampledRuns]


@dataclass(frozen=True)
class _Replays:
    policy: Policy
    site: Site
    changed: datetime | None
    workers: WorkerOptions | None = None
    textbook: bool = False


def study_cluster(
    sources: Sources = None,
    *,
    baseline: Policy | str | None = None,
    compare: datetime | None = None,
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    resource: Resource | None = None,
    anonymize: bool = False,
    textbook: bool = False,
    workers: WorkerOptions | None = None,
    now: datetime | None = None,
) -> Study:
    """Where the hours and the waiting went, and which change to `baseline` would help.

    The default baseline is the model of the site's Slurm. With `compare`, the time of a past change, the study says
    instead whether that change delivered. `textbook` adds the textbook policies, for reference.
    """
    policy = as_policy(baseline)
    inputs = Inputs.of(sources, cluster=cluster, slurm=slurm, where=where, reading=reading, now=now)
    if compare is not None and not (isinstance(compare, datetime) and compare.tzinfo):
        raise InputError("compare is a datetime with a zone, as in datetime(2026, 1, 1, tzinfo=UTC).")
    history = read_history(inputs)
    scope = scope_of(inputs, history, resource)
    replays = _Replays(policy, stated_site(inputs, history, scope.cluster, before=compare), compare, workers, textbook)
    measure = partial(measured_if_readable, inputs, history, scope.jobs, covers=scope.covers)
    return _study(inputs, history, scope, measure, replays, anonymize=anonymize)


def study_demo(seed: int = 1) -> Study:
    """The study that `study_cluster` would give for a generated cluster."""
    inputs, history = Inputs.of(slurm=SlurmOptions(calibrate=False)), generate_history(seed)
    replays = _Replays(as_policy(None), SITE, changed=None)
    scope = scope_of(inputs, history)
    matched = Measured.matched(*generate_measurements(history, seed), scope.jobs)
    measured = SampledRuns.of([matched], inputs.settings.findings, scope.covers)
    return _study(inputs, history, scope, lambda _: measured, replays, anonymize=False)


def write_report(result: Study, out: Path | str) -> None:
    """Write the study as one HTML file that opens offline."""
    write_text(out, render_page(result))


def _study(
    inputs: Inputs, history: History, named: Scope, measure: _Measure, replays: _Replays, *, anonymize: bool
) -> Study:
    report_progress("Measuring use and waits")
    check, unmeasured = check_capacity(named), list[Notice]()
    measured, scope = measure(unmeasured.append), anonymized(named) if anonymize else named
    other: Resource = "cpus" if scope.resource == "gpus" else "gpus"
    has_other = scope.cluster is not None and scope.cluster.total(other) and has(scope.jobs, other)
    use, other_use = measure_use(scope, scope.resource), measure_use(scope, other) if has_other else None
    settings, where, efficiency = inputs.settings, inputs.where, None
    if gpu_use := next((found for found in (use, other_use) if found and found.resource == "gpus"), None):
        efficiency = measure_efficiency(
            scope, gpu_use, measured, settings.findings, settings.costs, anonymous=anonymize
        )
        unmeasured += unrecorded_runs(scope, measured)
    limits = settings.findings
    cores = measure_cores(scope, measured, limits)
    # The site's limits and shares go by the real names.
    needing = replace(named, jobs=with_needs(with_run_use(named.jobs, measured, limits), measured, limits))
    # Free the measurements, because the replays need the memory.
    del measured
    comparison, plan, delivery, replay_notices = _replayed(
        inputs, history, needing, replays, contradicted=check.contradicted
    )
    notices = (*check.warnings, *scope.notices, *unmeasured, *left_out_of_record(scope), *replay_notices)
    notices, selected = tuple(dict.fromkeys(notices)), scope.jobs.filter("selected")
    mpi, unreadable = measure_mpi_waits(history.stores, named.jobs.filter("selected"))
    notices += tuple(unreadable)
    pricing = None
    if named.cluster and named.cluster.total("gpus"):
        pricing = PriceStudy(named.cluster, replays.site, PriceOptions(), settings, named, efficiency).conclude()
        pricing = without_lines(pricing) if history.is_anonymized else pricing
    if anonymize:
        names = all_aliases(named, named.cluster, [])
        comparison = comparison and _anonymous_comparison(comparison, names["user"], names["partition"])
        plan = plan and plan.with_users_renamed(names["user"])
        if delivery and delivery.fit:
            delivery = replace(delivery, fit=delivery.fit.with_partitions_renamed(names["partition"]))
        efficiency = efficiency and _with_types_renamed(efficiency, names["gpu_type"])
        pricing = pricing and renamed(pricing, names)
        mpi = mpi and mpi.anonymous(names["user"])
    return Study(
        sources=() if anonymize else tuple(Path(source).name or source for source in history.sources),
        filter=filter_without_names(where, scope) if anonymize else where,
        traits=scope.traits,
        covers=tuple((datetime.fromtimestamp(a, UTC), datetime.fromtimestamp(b, UTC)) for a, b in scope.covers),
        cluster_name=None if anonymize else history.cluster_name,
        jobs=selected.select(JOB_COUNT).item(),
        runs=selected.height,
        users=selected["user"].drop_nulls().n_unique() or None,
        resource=scope.resource,
        cluster_origin=scope.cluster.origin if scope.cluster else None,
        use=use,
        other_use=other_use,
        by_gpu_type=_by_gpu_type(pricing),
        by_partition=measure_partitions(scope, inputs.where),
        preemptible=measure_preemptible(named, replays.site),
        waits=measure_waits(scope),
        limits=measure_limits(scope),
        by_outcome=by_outcome(scope),
        lost=measure_lost(scope),
        by_user=by_owner(scope, "user"),
        by_account=by_owner(scope, "account"),
        efficiency=efficiency,
        cores=cores,
        comparison=comparison,
        delivery=delivery,
        notices=tuple(map(without_names, notices)) if anonymize else notices,
        pricing=pricing,
        mpi=mpi,
        plan=plan,
    )


def _by_gpu_type(pricing: Pricing | None) -> pl.DataFrame | None:
    """How full each type of GPU was. The study of prices has measured that."""
    rows = [(pool.name, pool.capacity, pool.duty_pct, pool.mean_wait_s) for pool in (pricing.sides if pricing else ())]
    return pl.DataFrame(rows, FULLNESS, orient="row").filter(pl.col("name") != CPU_POOL) if rows else None


def _anonymous_comparison(comparison: Comparison, users: dict[str, str], partitions: dict[str, str]) -> Comparison:
    model = replace(comparison.model, unmodelled=settings_without_names(comparison.model.unmodelled))
    fit = comparison.fit and comparison.fit.with_partitions_renamed(partitions)
    return replace(comparison, model=model, fit=fit).with_users_renamed(users)


def _with_types_renamed(efficiency: Efficiency, types: dict[str, str]) -> Efficiency:
    """Aliases Slurm's GPU types. Any other name is a model as the GPU's driver gave it, and is kept."""
    if (rows := efficiency.by_gpu_type) is None:
        return efficiency
    return replace(efficiency, by_gpu_type=rows.with_columns(rows["name"].replace(types)))


def _replayed(
    inputs: Inputs, history: History, scope: Scope, replays: _Replays, *, contradicted: bool
) -> tuple[Comparison | None, Plan | None, Delivery | None, list[Notice]]:
    try:
        today, scope, notices = baseline_for_search(
            inputs, history, scope, replays.site, replays.policy, REFRESH_S, replays.changed
        )
    except NotReplayableError as error:
        if replays.changed:
            raise
        return None, None, None, [*error.notices, Notice("note", f"Nothing was replayed: {error.reason}.")]
    with open_pool(replays.workers) as pool:
        runner = TrialRunner(today, scope, pool)
        if replays.changed:
            return None, None, measure_delivery(runner), notices
        comparison, searched = compare_changes(
            runner, replace(QUICK, textbook=replays.textbook), contradicted=contradicted
        )
        plan = make_plan(runner, comparison, inputs.settings.costs, QUICK.plan_seeds)
    return comparison, plan, None, notices + searched
