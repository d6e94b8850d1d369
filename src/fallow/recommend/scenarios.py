"""The changes that a report tries, each replayed beside the baseline."""

from dataclasses import dataclass, replace
from typing import Literal

from fallow.model.cluster import Resource
from fallow.model.notices import Notice
from fallow.model.units import DAY, HOUR
from fallow.model.waits import WaitStats
from fallow.replay.policies import POLICIES, Policy
from fallow.replay.problem import NotReplayableError, Problem
from fallow.replay.runner import Replay, replay

CAPACITY_STEP = 0.1
# Conservative backfill costs time in proportion to its depth, which long logs cannot afford in a report.
_LONG_LOG_JOBS, _LONG_LOG_DEPTH = 100_000, 100


@dataclass(frozen=True)
class Scenario:
    """Changes are against the baseline on the same jobs, and None where the baseline is 0.

    `capacity` is the amount of the main resource, and `unfit_jobs` counts those that a smaller cluster cannot hold.
    """

    name: str
    kind: Literal["scheduling", "capacity"]
    basis: Literal["simulated", "assumed"]
    policy: Policy
    capacity: int | None
    stats: WaitStats
    unfit_jobs: int
    mean_wait_change_pct: float | None
    p99_wait_change_pct: float | None
    mean_user_wait_change_pct: float | None
    notices: tuple[Notice, ...]


def affordable(policy: Policy, problem: Problem) -> Policy:
    costly = policy.backfill == "conservative" and policy.backfill_depth is None
    return (
        replace(policy, backfill_depth=_LONG_LOG_DEPTH) if costly and problem.jobs.height > _LONG_LOG_JOBS else policy
    )


def try_scenarios(problem: Problem, policy: Policy, baseline: Replay, resource: Resource) -> list[Scenario]:
    """The baseline first, then other policies, then more and less hardware."""

    baseline_stats = baseline.stats()

    def scenario(name: str, changed: Policy, changed_problem: Problem) -> Scenario:
        same_hardware = changed_problem is problem
        result = baseline if same_hardware and changed == policy else replay(changed_problem, changed)
        before, after = baseline_stats, result.stats()
        if not same_hardware:
            before = replace(baseline, jobs=baseline.jobs.join(changed_problem.unfit, on="job", how="anti")).stats()
        return Scenario(
            name=name,
            kind="scheduling" if same_hardware else "capacity",
            basis="assumed" if problem.assumed else "simulated",
            policy=changed,
            capacity=changed_problem.cluster.total(resource),
            stats=after,
            unfit_jobs=0 if same_hardware else changed_problem.unfit.height,
            mean_wait_change_pct=change_pct(before.mean_wait_s, after.mean_wait_s),
            p99_wait_change_pct=change_pct(before.p99_wait_s, after.p99_wait_s),
            mean_user_wait_change_pct=change_pct(before.mean_user_wait_s, after.mean_user_wait_s),
            notices=result.notices,
        )

    scenarios = [scenario(changed.name, changed, problem) for changed in _policies(policy, problem)]
    for step in (CAPACITY_STEP, -CAPACITY_STEP):
        cluster = problem.cluster.scaled(1 + step, resource)
        if change := change_pct(problem.cluster.total(resource), cluster.total(resource)):
            try:
                scenarios.append(scenario(f"capacity {change:+.0f}%", policy, problem.on(cluster)))
            except NotReplayableError:
                continue
    return scenarios


def change_pct(before: float | None, after: float | None) -> float | None:
    return 100 * (after / before - 1) if before and after is not None else None


def _policies(baseline: Policy, problem: Problem) -> list[Policy]:
    policies = [baseline, *(replace(policy, placement=baseline.placement) for policy in POLICIES.values())]
    policies += [
        Policy.named(name, order="smallest-first", ageing_s=ageing_s, placement=baseline.placement)
        for name, ageing_s in (("easy", 4 * HOUR), ("easy", DAY), ("easy++", DAY))
    ]
    if not problem.pooled:
        policies.append(replace(baseline, placement="best-fit"))
    return list(dict.fromkeys(affordable(policy, problem) for policy in policies))
