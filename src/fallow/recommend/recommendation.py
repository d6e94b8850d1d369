"""Everything that `fallow recommend` says, as data."""

from dataclasses import dataclass, replace

from fallow.model.cluster import Resource
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice
from fallow.recommend.comparison import Comparison
from fallow.recommend.evaluation.results import ScenarioResult
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.plan import Plan
from fallow.recommend.slurm_files.configuration import Configuration
from fallow.recommend.slurm_files.folders import Folder, Withheld, folder_for, folder_name
from fallow.recommend.slurm_files.shards import ShardLines
from fallow.recommend.slurm_files.table import Table
from fallow.replay.changes.base import Change
from fallow.replay.changes.change_set import ChangeSet
from fallow.slurm.missing import Missing


@dataclass(frozen=True)
class Recommendation:
    """`configuration` applies the winner. `table` is the submit module's first table, renewed every `refresh_s`.

    `shards` switches sharing on, and `sharing_module` is then the module with both the winner's rules and its own.
    A change is not written while a setting that is needed to tell that it is safe is `missing`.
    `folders` has one for each step of the `plan`, and for each scenario.
    """

    comparison: Comparison
    resource: Resource
    traits: frozenset[Trait]
    refresh_s: int
    configuration: Configuration | None
    table: Table | None
    notices: tuple[Notice, ...]
    shards: ShardLines | None = None
    sharing_module: str | None = None
    missing: tuple[Missing, ...] = ()
    plan: Plan | None = None
    folders: tuple[Folder, ...] = ()


def with_folders(
    runner: TrialRunner, comparison: Comparison, plan: Plan | None, *, is_anonymized: bool
) -> tuple[Comparison, Plan | None, list[Folder]]:
    """Gives each step and each scenario a folder. The site's own decisions get files only on request."""
    folders: list[Folder] = []

    def add(path: str, scenario: ScenarioResult, change: ChangeSet, *, is_decision: bool) -> Folder:
        asks = is_decision and not runner.allow_policy_change
        withheld: Withheld | None = (
            "harmful" if scenario.refused not in (None, "record") else "decision" if asks else None
        )
        folders.append(
            folder_for(path, scenario, runner, is_anonymized=is_anonymized, withheld=withheld, change=change)
        )
        return folders[-1]

    def placed(scenario: ScenarioResult) -> ScenarioResult:
        if not scenario.change:
            return scenario
        path = f"scenarios/{folder_name(1 + len(folders), scenario.name)}"
        return add(
            path, scenario, scenario.change, is_decision=bool(scenario.policy or scenario.change.user_cap)
        ).scenario

    scenarios, apart = (tuple(map(placed, own)) for own in (comparison.scenarios, comparison.policy_changes))
    steps, in_module = [], list[Change]()
    for nth, step in enumerate(plan.steps if plan else (), 1):
        # There is one submit module, so a later step's must have an earlier one's rules too.
        uses_module = step.change.sharing or step.change.head_start_s or step.change.short_pool_pct
        in_module += step.change.parts if uses_module else ()
        change, path = ChangeSet(*in_module) if uses_module else step.change, f"plan/{folder_name(nth, step.name)}"
        steps.append(replace(step, folder=add(path, step.together, change, is_decision=step.is_decision).path))
    comparison = replace(comparison, scenarios=scenarios, policy_changes=apart)
    return comparison, plan and replace(plan, steps=tuple(steps)), folders
