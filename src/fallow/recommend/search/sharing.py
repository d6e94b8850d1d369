"""What sharing GPUs would gain, alone and with the best change to scheduling. Choices rest on the earlier part."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from fallow.model.notices import Notice
from fallow.model.samples.gpu_needs import ASKS_ONE_GPU
from fallow.recommend.evaluation.results import ScenarioResult, scenario_of
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.evaluation.scoring import wins
from fallow.recommend.evaluation.trials import Trial
from fallow.recommend.search.candidates import Candidate, rank
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.share_gpus import ShareGpus, shard_obstacle
from fallow.replay.sharing.eligible import may_share
from fallow.replay.sharing.needs import LIGHT_PCTS
from fallow.replay.sharing.plan import MIG_SIZES, SharingPlan

_NODES_PCTS = (25, 50, 100)
# The number of GPUs to set apart, as multiples of what the sharing jobs need on average.
_SPARE = (1.5, 3)
# Fewer shared nodes are easier to run, so they win if their score is within this factor of the best.
_NEARLY_AS_GOOD = 1.03


@dataclass(frozen=True)
class Sharing:
    """`shards` and `combined` name scenarios. `use` says whether jobs' GPU use was measured or drawn at random.

    `ceiling` knows each job's use in advance. `profiles` are the shards under each assumed profile, if use was drawn.
    """

    recommended: bool
    use: Literal["measured", "assumed"]
    measured_pct: float
    card_mib: int
    shards: str
    combined: str | None
    ceiling: ScenarioResult | None
    profiles: tuple[ScenarioResult, ...]
    replays: int


def study_sharing(
    runner: TrialRunner, winner: ChangeSet | None, notices: list[Notice], *, repeats: int, others: int, steering: int
) -> tuple[Sharing | None, list[ScenarioResult]]:
    """Score the ways to share GPUs. Shards, which Fallow can configure, get `repeats` replays; the rest, `others`."""
    if not runner.today.cluster.whole_gpus or runner.needs.measured_pct is None:
        return None, []
    began, before = runner.replays, runner.mean(Trial().repeated(repeats))
    plain = SharingPlan(light_pct=None if runner.needs.is_measured else LIGHT_PCTS[1])
    obstacle = _obstacle(runner, plain)
    shards = None if obstacle else _chosen(runner, _sizes(runner, plain), steering)
    if not (shards and (plan := shards.change.sharing)):
        if not runner.ran_out:
            notices.append(Notice("note", f"Not tried: sharing GPUs, because {obstacle or 'no card can be spared'}."))
        return None, []
    slices = (replace(plain, method="mig", mig_instances=count) for count in MIG_SIZES)
    mig = _chosen(
        runner, [size for cut in slices for size in _sizes(runner, cut)[: 2 if steering > 1 else 1]], steering
    )
    combined = winner and winner.plus(ShareGpus(plan))
    mps = ChangeSet(ShareGpus(replace(plan, method="mps")))
    ceiling = ChangeSet(ShareGpus(replace(plan, foresight=True)))
    profiles = [ChangeSet(ShareGpus(replace(plan, light_pct=pct))) for pct in LIGHT_PCTS if plan.light_pct]
    shown = [change for change in (combined, shards.change, mps, mig and mig.change) if change]
    counts = dict.fromkeys([*shown, ceiling, *profiles], others) | dict.fromkeys(shown[: 2 if winner else 1], repeats)
    trials = {change: Trial(change).repeated(count) for change, count in counts.items()}
    runner.run("Sharing GPUs", *trials.values())
    found = {
        c: scenario for c, repeated in trials.items() if (scenario := scenario_of(runner, c.name, repeated, before))
    }
    if shards.change not in found:
        return None, []
    for earlier in filter(None, (shards, mig)):
        if scenario := found.get(earlier.change):
            found[earlier.change] = scenario.after(earlier)
    # Shards would be applied together with the winner, so the combination must do no harm.
    go_together = not combined or (combined in found and not found[combined].refused)
    return Sharing(
        recommended=wins(found[shards.change]) and go_together,
        use="assumed" if profiles else "measured",
        measured_pct=runner.needs.measured_pct,
        card_mib=runner.needs.gpu_mib,
        shards=shards.change.name,
        combined=combined.name if combined and combined in found else None,
        ceiling=found[ceiling].brief() if ceiling in found else None,
        profiles=tuple(found[change].brief() for change in profiles if change in found),
        replays=runner.replays - began,
    ), [found[change] for change in shown if change in found]


def _obstacle(runner: TrialRunner, plan: SharingPlan) -> str | None:
    if runner.today.cluster.shards_per_gpu:
        return "the cluster already has shards"
    if obstacle := shard_obstacle(runner.today.site):
        return obstacle
    if not (runner.today.pooled or plan.nodes(runner.today.cluster)):
        return "every node mixes types of GPU"
    if runner.today.jobs["user"].null_count() == runner.today.jobs.height:
        return "the log names no users, so earlier runs cannot be told apart"
    if not runner.today.jobs.select((ASKS_ONE_GPU & may_share(runner.today, plan)).any()).item():
        return (
            "each one-GPU job is under a minimum on GPUs, or in a partition that is exclusive or mixes types on a node"
        )
    return (
        None if _needed_pct(runner, plan) else "no job of the earlier half was known to be light when it was submitted"
    )


def _needed_pct(runner: TrialRunner, plan: SharingPlan) -> float:
    """The percentage of all GPUs that the earlier part's sharing jobs would fill on average."""
    needs = runner.needs.table(plan.light_pct).select("job", slots=plan.slots(runner.needs.gpu_mib))
    jobs = runner.earlier.jobs.join(needs, on="job", how="left")
    held_s, span_s = jobs.select(
        (pl.col("slots") * pl.col("run_s") * may_share(runner.today, plan)).sum(),
        pl.max("enters_s") - pl.min("enters_s"),
    ).row(0)
    return float(100 * held_s / plan.slots_per_gpu / max(1, span_s) / (runner.today.cluster.whole_gpus or 1))


def _sizes(runner: TrialRunner, plan: SharingPlan) -> list[SharingPlan]:
    """The plan with each share of nodes to try, the smallest first."""
    if runner.today.pooled or plan.profile:
        needed = _needed_pct(runner, plan)
        return [replace(plan, nodes_pct=min(50, math.ceil(spare * needed))) for spare in _SPARE if needed]
    plans = (replace(plan, nodes_pct=pct) for pct in _NODES_PCTS)
    return list({len(sized.nodes(runner.today.cluster)): sized for sized in plans}.values())


def _chosen(runner: TrialRunner, plans: list[SharingPlan], repeats: int) -> Candidate | None:
    ranked = rank(runner, (ChangeSet(ShareGpus(plan)) for plan in plans), repeats, "Trying ways to share GPUs")
    good = [found for found in ranked if not found.harm and found.score <= _NEARLY_AS_GOOD * ranked[0].score]
    fewest = min(good, key=lambda found: found.change.sharing.nodes_pct if found.change.sharing else 0, default=None)
    return fewest or next(iter(ranked), None)
