"""A folder of configuration for each scenario, or the reason why it has none."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from fallow.model.units import MINUTE
from fallow.recommend.evaluation.results import ScenarioResult
from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.slurm_files.writing import SlurmFiles, write_for_slurm
from fallow.replay.changes.base import Sizing
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.share_gpus import ShareGpus, shard_obstacle

Withheld = Literal["unfit", "harmful", "decision", "unsafe", "not_shards"]
_NONE = SlurmFiles(None, None, None, ())


@dataclass(frozen=True)
class Folder:
    """The files that apply `change`, under `path`. With "unsafe", `obstacle` says why they are `withheld`."""

    path: str
    scenario: ScenarioResult
    change: ChangeSet
    files: SlurmFiles
    withheld: Withheld | None = None
    obstacle: str | None = None


def folder_name(nth: int, name: str) -> str:
    return "-".join([str(nth), *re.findall("[a-z0-9]+", name.lower())])[:60].rstrip("-")


def folder_for(
    path: str,
    scenario: ScenarioResult,
    runner: TrialRunner,
    *,
    is_anonymized: bool,
    withheld: Withheld | None = None,
    change: ChangeSet | None = None,
) -> Folder:
    """The folder for the scenario's change, or for that `change` alone. It has no files if they are `withheld`."""
    change = change or scenario.change or ChangeSet()
    folder = Folder(path, replace(scenario, folder=path), change, _NONE)
    plan, sizing = change.sharing, Sizing(runner.today, MINUTE, runner.scope)
    if withheld := "unfit" if scenario.unfit_jobs else "not_shards" if plan and plan.method != "shards" else withheld:
        return replace(folder, withheld=withheld)
    # A search has tried only the changes that are safe, but anything may be named.
    obstacles = [*(part.obstacle(sizing) for part in change.parts), plan and shard_obstacle(runner.today.site)]
    if obstacle := next(filter(None, obstacles), None):
        return replace(folder, withheld="unsafe", obstacle=obstacle)
    others = change.without(ShareGpus)
    partitions = runner.scope.only_partitions
    files = write_for_slurm(others if others.parts else None, plan, runner, partitions, is_anonymized=is_anonymized)
    return replace(folder, files=files)
