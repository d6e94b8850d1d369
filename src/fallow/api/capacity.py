"""Whether to buy GPUs, which type, how many and by when."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.analysis.cluster.anonymize import all_aliases
from fallow.analysis.cluster.capacity import check_capacity
from fallow.analysis.cluster.pools import CPU_POOL, MOST_UNPLACED, PoolUse, measure_pools, unplaced_share, with_pools
from fallow.analysis.job.gpu_memory import with_gpu_memory
from fallow.analysis.job.gpu_needs import with_needs
from fallow.analysis.job.run_use import with_run_use
from fallow.api.baseline import as_policy, baseline_for_search
from fallow.api.inputs import read_history, scope_of
from fallow.api.measurements import measured_if_readable
from fallow.capacity.anonymize import renamed
from fallow.capacity.gpu_types import gpu_types
from fallow.capacity.options import CapacityOptions
from fallow.capacity.record import limits_of_the_log, recorded_types
from fallow.capacity.replays import Replays
from fallow.capacity.result import Capacity
from fallow.capacity.study import CapacityStudy
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.site import stated_site
from fallow.model.errors import InputError
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import has
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, WorkerOptions
from fallow.recommend.comparison import compare_changes
from fallow.recommend.evaluation.caveats import caveats
from fallow.recommend.evaluation.effort import QUICK
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.support import doubt_after, doubt_before, fit_remedies
from fallow.recommend.plan import Step, make_plan
from fallow.replay.calibration.fit import measure_fit
from fallow.replay.prediction import REFRESH_S
from fallow.report.capacity.page import capacity_page
from fallow.system.files import write_text
from fallow.workers.opening import open_pool


def plan_capacity(
    sources: Sources = None,
    options: CapacityOptions | None = None,
    *,
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    anonymize: bool = False,
    workers: WorkerOptions | None = None,
    now: datetime | None = None,
) -> Capacity:
    """The fewest GPUs of each type that meet a target for the mean wait, and what would do without them."""
    options = options or CapacityOptions()
    inputs = Inputs.of(sources, cluster=cluster, slurm=slurm, where=where, reading=reading, now=now)
    history, limits, costs = read_history(inputs), inputs.settings.findings, inputs.settings.costs
    scope = scope_of(inputs, history)
    pools, gpu_pool = _gpu_pools(scope)
    assert scope.cluster and scope.period
    begin, end = scope.period
    check, site = check_capacity(scope), stated_site(inputs, history, scope.cluster)
    notices = [*check.warnings, *scope.notices]
    if names := [name for own in inputs.where.names.values() for name in own]:
        notices.append(Notice("warning", "Only the chosen jobs' waits are held to the target.", tuple(names)))
    measured = measured_if_readable(inputs, history, scope.jobs, notices.append)
    jobs = with_needs(with_run_use(with_gpu_memory(scope.jobs, measured, limits), measured, limits), measured, limits)
    del measured
    named = replace(scope, jobs=jobs.with_columns(gpu_pool))
    types = gpu_types(named.jobs, scope.cluster, pools, options)
    baseline, scope, prepared = baseline_for_search(inputs, history, named, site, as_policy(None), REFRESH_S)
    if baseline.today.pooled and (options.new_types or options.retire or len(types) > 1):
        raise InputError("telling types of GPU apart needs each job's nodes, and the cluster's. Give --cluster.")
    with open_pool(workers) as pool:
        runner = TrialRunner(baseline, scope, pool)
        whole, doubt = runner.first_replay(baseline.split), doubt_before(baseline, scope)
        fit = measure_fit(whole, scope, baseline.absent_inputs, baseline.split)
        doubt = doubt or doubt_after(whole, baseline.split, fit, contradicted=check.contradicted)
        doubt = None if doubt == "no_waiting" else doubt
        # The answer says how well the replay fits, so that caveat is left out here.
        fitting = fit and replace(fit, grade="good", earlier_grade=None)
        said = caveats(fitting, whole.preemptions(), baseline, scope, end - begin) if not doubt else ()
        result = Capacity(
            verdict="unknown",
            target_wait_s=options.target_wait_s,
            growth_pct=options.growth_pct,
            years=options.years,
            load_pct=round(100 * (options.load_after(options.years) - 1), 2),
            since=datetime.fromtimestamp(begin, UTC),
            until=datetime.fromtimestamp(end, UTC),
            traits=scope.traits,
            basis=baseline.today.workload.basis,
            costs=costs,
            grade=None if not fit else "fair" if (fit.grade, fit.earlier_grade) == ("good", "poor") else fit.grade,
            by_gpu_type=tuple(recorded_types(types, named, whole)),
            doubt=doubt,
            remedies=fit_remedies(baseline, fit) if fit else (),
            notices=tuple(dict.fromkeys([*notices, *prepared, *said, *limits_of_the_log(types, scope, options)])),
        )
        del whole

        def plan_steps() -> Sequence[Step]:
            comparison, _ = compare_changes(runner, QUICK, contradicted=check.contradicted)
            plan = make_plan(runner, comparison, costs, QUICK.plan_seeds)
            return plan.steps if plan else ()

        if not doubt:
            recorded_s = {row.gpu_type: row.mean_wait_s for row in result.by_gpu_type if row.mean_wait_s is not None}
            replays = Replays(runner.today, baseline.split, recorded_s, pool)
            result = CapacityStudy(result, types, replays, options).conclude(plan_steps)
    if not (doubt or any(row.obstacle == "poor_fit" for row in result.by_gpu_type)):
        result = replace(result, remedies=())
    return renamed(result, all_aliases(named, named.cluster, list(types))["gpu_type"]) if anonymize else result


def write_capacity(result: Capacity, out: Path | str) -> None:
    """Write the advice as one HTML page that opens offline."""
    write_text(out, capacity_page(result))


def _gpu_pools(scope: Scope) -> tuple[list[PoolUse], pl.Series]:
    """Each type's use, and each job's type as `gpu_pool`."""
    if not (scope.cluster and scope.cluster.total("gpus")):
        raise InputError("the cluster has no GPUs to plan for. If it has some, describe them with --cluster.")
    if not (scope.period and has(scope.jobs, "start") and has(scope.jobs, "submit")):
        raise InputError("the log lacks submit or start times, so no replay could be checked against its waits.")
    jobs = with_pools(scope.jobs, scope.cluster)
    if (unplaced := unplaced_share(jobs)) is None:
        raise InputError("no job in the log had a GPU. Does AccountingStorageTRES list gres/gpu?")
    if unplaced > MOST_UNPLACED:
        raise InputError("the log does not say which type of GPU many jobs had. Add NodeList to it.")
    pools = [pool for pool in measure_pools(jobs, scope) if pool.name != CPU_POOL]
    return pools, jobs.select(gpu_pool=pl.when(pl.col("side") != CPU_POOL).then("side")).to_series()
