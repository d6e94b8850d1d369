"""One replay."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import polars as pl

from fallow.analysis.capacity import check_capacity
from fallow.api.inputs import Sources, read_history, scope_of
from fallow.model.cluster import Resource
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions
from fallow.model.steps import Steps, Stretches
from fallow.model.waits import WaitStats
from fallow.replay.policies import Policy
from fallow.replay.problem import prepare
from fallow.replay.runner import replay


@dataclass(frozen=True)
class Simulation:
    """`basis` is "assumed" if the cluster's size or many time limits had to be made up.

    `schedule` has `job_id`, `submit`, `start` and `end`, in Unix seconds.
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
    schedule: pl.DataFrame
    notices: tuple[Notice, ...]


def simulate_policy(
    sources: Sources = None,
    *,
    policy: Policy | str = "easy",
    cluster: ClusterOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Simulation:
    """Replay the jobs that ran, from an empty cluster, under `policy`."""
    policy = Policy.named(policy) if isinstance(policy, str) else policy
    where = where or Filter()
    scope = scope_of(read_history(sources, reading, where, now), cluster, where)
    problem = prepare(scope.jobs, scope.cluster, policy.placement)
    result = replay(problem, policy)
    start, end = pl.col("start_s"), pl.col("start_s") + pl.col("run_s")
    used = Steps.of(result.jobs.filter("selected"), start, end, scope.size)
    time = Stretches.of(scope.covers, used) if scope.covers else None
    jobs = result.jobs.filter("counted")
    return Simulation(
        policy=policy,
        basis="assumed" if problem.assumed else "simulated",
        pooled=problem.pooled,
        resource=scope.resource,
        capacity=scope.capacity,
        stats=result.stats(),
        used_pct=100 * time.mean(time.levels(used)) / scope.capacity if time and scope.capacity else None,
        recorded_mean_wait_s=jobs.select(pl.mean("recorded_wait_s")).item(),
        unfit_jobs=problem.unfit.height,
        engine_s=result.engine_s,
        schedule=jobs.select(
            job_id=pl.coalesce("job_id", (pl.col("job") + 1).cast(pl.String)),
            submit=pl.coalesce(pl.col("submit").dt.epoch("s"), "arrival_s"),
            start=start,
            end=end,
        ),
        notices=(*scope.notices, *check_capacity(scope).warnings, *problem.notices, *result.notices),
    )
