"""One replay."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import polars as pl

from fallow.analysis.capacity import check_capacity
from fallow.api.baseline import as_policy, site_of
from fallow.api.inputs import Sources, read_history, scope_of
from fallow.api.measurements import jobs_with_needs
from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions
from fallow.model.progress import report_progress
from fallow.model.scope import Scope
from fallow.model.steps import Steps, Stretches
from fallow.model.waits import WaitStats
from fallow.recommend.caveats import inference_notices
from fallow.replay.fit import Fit, measure_fit
from fallow.replay.policies import Policy
from fallow.replay.prediction import REFRESH_S
from fallow.replay.problem import UNUSED_BY_REPLAYS, NotReplayableError, Problem, prepare
from fallow.replay.runner import Replay, replay
from fallow.replay.sharing.effects import HELD_SIZE, Effects, effects_of
from fallow.replay.sharing.needs import LIGHT_PCTS, Needs
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.sharing.run import Cardware, SharedReplay, replay_shared
from fallow.replay.slurm.baseline import Baseline, Model, establish
from fallow.replay.slurm.model import Setup, replay_slurm
from fallow.slurm.site import Site


@dataclass(frozen=True)
class Simulation:
    """`basis` is "assumed" if the cluster's size or many time limits had to be made up.

    `schedule` has `job_id`, `submit`, `start` and `end`, in Unix seconds. Only the Slurm model has a `model`.
    """

    policy: Policy
    basis: Literal["simulated", "assumed"]
    pooled: bool
    resource: Resource
    capacity: int | None
    stats: WaitStats
    used_pct: float | None
    recorded_mean_wait_s: float | None
    unfit_jobs: int
    engine_s: float
    model: Model | None
    fit: Fit | None
    schedule: pl.DataFrame
    notices: tuple[Notice, ...]
    sharing: Effects | None = None


def simulate_policy(
    sources: Sources = None,
    *,
    policy: Policy | str = "easy",
    share: SharingPlan | None = None,
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Simulation:
    """Replay the log under `policy`. Only the Slurm model can `share` cards."""
    policy, where, slurm = as_policy(policy), where or Filter(), slurm or SlurmOptions()
    if not policy.is_slurm and (slurm.files or slurm.version):
        raise InputError(f"Slurm's configuration has no effect on {policy.name}. Add --policy slurm.")
    if share and not policy.is_slurm:
        raise InputError(f"{policy.name} cannot share GPUs. Add --policy slurm.")
    scope, problem, site, notices = _read(sources, policy, share, slurm, cluster, where, reading, now)
    model = since = effects = None
    if site:
        today = establish(problem, scope, site, policy, calibrated=False)
        # The model has its own copy of the jobs, and three copies of millions are too many.
        scope = replace(scope, jobs=scope.jobs.clear())
        problem = problem if share else replace(problem, jobs=problem.jobs.select("counted"))
        today = replace(today, problem=problem)
        today = today.calibrated(scope, daily=True) if slurm.calibrate else today
        result: Replay
        if share:
            share, result = _shared(today, share, notices)
            effects = effects_of(result, share)
        else:
            result = replay_slurm(today.world, progress=_progress)
        # What was fitted to the earlier half is graded on the later.
        model, since = today.model, today.split if today.model.inferred else None
        notices += [*today.notices, *inference_notices(model, scope.resource)]
    else:
        result = replay(problem, policy)
    start, end = pl.col("start_s"), pl.col("start_s") + pl.col("run_s")
    size = HELD_SIZE if share else scope.size
    used = Steps.of(result.jobs.filter("selected"), start, end, size)
    time = Stretches.of(scope.covers, used) if scope.covers else None
    jobs = result.jobs.filter("counted")
    return Simulation(
        policy=policy,
        basis="assumed" if share and share.is_assumed else problem.basis,
        pooled=problem.pooled,
        resource=scope.resource,
        capacity=scope.capacity,
        stats=result.stats(),
        used_pct=100 * time.mean(time.levels(used)) / scope.capacity if time and scope.capacity else None,
        recorded_mean_wait_s=jobs.select(pl.mean("recorded_wait_s")).item(),
        unfit_jobs=problem.unfit.height,
        engine_s=result.engine_s,
        model=model,
        fit=None if share else measure_fit(result, scope, since),
        schedule=jobs.select(
            job_id=pl.coalesce("job_id", (pl.col("job") + 1).cast(pl.String)),
            submit="submit_s",
            start=start,
            end=pl.col("end_s") if share else end,
        ),
        notices=(*notices, *result.notices),
        sharing=effects,
    )


def _read(
    sources: Sources,
    policy: Policy,
    share: SharingPlan | None,
    slurm: SlurmOptions,
    cluster: ClusterOptions | None,
    where: Filter,
    reading: ReadOptions | None,
    now: datetime | None,
) -> tuple[Scope, Problem, Site | None, list[Notice]]:
    """Only what a replay needs, so that the rest of a long history is let go."""
    history = read_history(sources, reading, where, now)
    scope = scope_of(history, cluster, where)
    notices = [*scope.notices, *check_capacity(scope).warnings]
    jobs = jobs_with_needs(history, scope.jobs, where, notices.append) if share else scope.jobs
    problem = prepare(jobs, scope.cluster, policy.placement)
    site = site_of(history, scope, slurm, cluster, reading) if policy.is_slurm else None
    return replace(scope, jobs=scope.jobs.drop(UNUSED_BY_REPLAYS)), problem, site, [*notices, *problem.notices]


def _shared(today: Baseline, plan: SharingPlan, notices: list[Notice]) -> tuple[SharingPlan, SharedReplay]:
    """The plan comes back with a profile if the log has too few measurements."""
    needs, world = Needs(today.problem.jobs, REFRESH_S), today.world
    if needs.measured_pct is None or not world.cluster.total("gpus"):
        raise InputError("--share needs a cluster with GPUs, and jobs that asked for one.")
    if world.cluster.shards_per_gpu:
        raise InputError("--share cannot be used on a cluster that already has shards.")
    if plan.light_pct is None and not needs.is_measured:
        plan = replace(plan, light_pct=LIGHT_PCTS[1])
        text = f"Only {needs.measured_pct:.0f}% of one-GPU hours were measured, so jobs' use of their cards is drawn"
        notices.append(Notice("warning", f"{text}, with {plan.light_pct}% of series light. A report gives a range."))
    table, cardware = needs.table(plan.light_pct), Cardware.of_site(needs.card_mib)
    try:
        return plan, replay_shared(world, Setup(world.scheduling), plan, table, cardware, _progress)
    except NotReplayableError as error:
        raise InputError(f"--share: {error.reason}.") from error


def _progress(done: float) -> None:
    report_progress("Replaying Slurm", done)
