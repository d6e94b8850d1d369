"""One replay."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import polars as pl

from fallow.analysis.capacity import check_capacity
from fallow.api.baseline import as_policy, site_of
from fallow.api.inputs import Sources, read_history, scope_of
from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions
from fallow.model.progress import report_progress
from fallow.model.steps import Steps, Stretches
from fallow.model.waits import WaitStats
from fallow.recommend.caveats import inference_notices
from fallow.replay.fit import Fit, measure_fit
from fallow.replay.policies import Policy
from fallow.replay.problem import prepare
from fallow.replay.runner import replay
from fallow.replay.slurm.baseline import Model, establish
from fallow.replay.slurm.model import replay_slurm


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


def simulate_policy(
    sources: Sources = None,
    *,
    policy: Policy | str = "easy",
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Simulation:
    """Replay the log under `policy`."""
    policy, where, slurm = as_policy(policy), where or Filter(), slurm or SlurmOptions()
    if not policy.is_slurm and (slurm.files or slurm.version):
        raise InputError(f"Slurm's configuration has no effect on {policy.name}. Add --policy slurm.")
    history = read_history(sources, reading, where, now)
    scope = scope_of(history, cluster, where)
    problem = prepare(scope.jobs, scope.cluster, policy.placement)
    check = check_capacity(scope)
    notices = [*scope.notices, *check.warnings, *problem.notices]
    model = since = None
    if policy.is_slurm:
        site = site_of(history, scope, slurm, cluster, reading)
        today = establish(problem, scope, site, policy, calibrated=slurm.calibrate)
        result = replay_slurm(today.world, progress=lambda done: report_progress("Replaying Slurm", done))
        # What was fitted to the earlier half is graded on the later.
        model, since = today.model, today.split if today.model.inferred else None
        notices += [*today.notices, *inference_notices(model, scope.resource)]
    else:
        result = replay(problem, policy)
    start, end = pl.col("start_s"), pl.col("start_s") + pl.col("run_s")
    used = Steps.of(result.jobs.filter("selected"), start, end, scope.size)
    time = Stretches.of(scope.covers, used) if scope.covers else None
    jobs = result.jobs.filter("counted")
    return Simulation(
        policy=policy,
        basis=problem.basis,
        pooled=problem.pooled,
        resource=scope.resource,
        capacity=scope.capacity,
        stats=result.stats(),
        used_pct=100 * time.mean(time.levels(used)) / scope.capacity if time and scope.capacity else None,
        recorded_mean_wait_s=jobs.select(pl.mean("recorded_wait_s")).item(),
        unfit_jobs=problem.unfit.height,
        engine_s=result.engine_s,
        model=model,
        fit=measure_fit(result, scope, since),
        schedule=jobs.select(
            job_id=pl.coalesce("job_id", (pl.col("job") + 1).cast(pl.String)),
            submit="submit_s",
            start=start,
            end=end,
        ),
        notices=(*notices, *result.notices),
    )
