"""Building the files for Slurm, for only those changes that are known to be safe on the site."""

from typing import NamedTuple

from fallow.recommend.evaluation.runner import TrialRunner
from fallow.recommend.slurm_files.configuration import Configuration, configuration_for
from fallow.recommend.slurm_files.shards import ShardLines, module_settings, shard_lines
from fallow.recommend.slurm_files.submit_module import module_text
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.share_gpus import ShareGpus
from fallow.replay.sharing.plan import SharingPlan
from fallow.slurm.missing import REAL_NAMES, Missing


class SlurmFiles(NamedTuple):
    """The texts and lines for Slurm, or the settings that are needed before they can be written."""

    configuration: Configuration | None
    shards: ShardLines | None
    sharing_module: str | None
    missing: tuple[Missing, ...]

    @property
    def module(self) -> str | None:
        return self.sharing_module or (self.configuration.module if self.configuration else None)


def write_for_slurm(
    change: ChangeSet | None,
    plan: SharingPlan | None,
    runner: TrialRunner,
    partitions: tuple[str, ...] = (),
    *,
    is_anonymized: bool = False,
) -> SlurmFiles:
    """`partitions` are those that were replayed, if not all were."""
    if is_anonymized and (change or plan):
        return SlurmFiles(None, None, None, (REAL_NAMES,))
    for_change = change.missing(runner.today) if change else ()
    for_shards = ChangeSet(ShareGpus(plan)).missing(runner.today) if plan else ()
    change, missing = None if for_change else change, tuple(dict.fromkeys([*for_change, *for_shards]))
    changed = change.apply(runner.today, runner.earlier) if change else runner.today
    edits = list(change.edits(runner.today, runner.earlier)) if change else []
    configuration = configuration_for(change, changed, partitions, edits) if change else None
    if for_shards or not plan:
        return SlurmFiles(configuration, None, None, missing)
    kept = changed.submit.short_nodes
    module = module_text(changed, partitions, module_settings(plan, changed, runner.needs.gpu_mib, kept))
    return SlurmFiles(configuration, shard_lines(plan, changed, kept), module, missing)
