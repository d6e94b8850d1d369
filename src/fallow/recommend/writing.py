"""What is written for Slurm: only the changes that are known to be safe on the site."""

from typing import NamedTuple

from fallow.recommend.changes import Change, setup_for
from fallow.recommend.configuration import Configuration, configuration_for
from fallow.recommend.lab import Lab
from fallow.recommend.missing import REAL_NAMES, Missing
from fallow.recommend.module import module_text
from fallow.recommend.safety import missing_for
from fallow.recommend.shards import ShardLines, module_settings, shard_lines
from fallow.replay.sharing.plan import SharingPlan


class SlurmFiles(NamedTuple):
    """The texts and lines for Slurm, or the settings that are needed before they can be written."""

    configuration: Configuration | None
    shards: ShardLines | None
    sharing_module: str | None
    missing: tuple[Missing, ...]


def write_for_slurm(
    change: Change | None,
    plan: SharingPlan | None,
    lab: Lab,
    partitions: tuple[str, ...] = (),
    *,
    is_anonymized: bool = False,
) -> SlurmFiles:
    """`partitions` are those that were replayed, if not all were."""
    if is_anonymized and (change or plan):
        return SlurmFiles(None, None, None, (REAL_NAMES,))
    world = lab.world
    for_change = missing_for(change, world) if change else ()
    for_shards = missing_for(Change(sharing=plan), world) if plan else ()
    change, missing = None if for_change else change, tuple(dict.fromkeys([*for_change, *for_shards]))
    setup = setup_for(change or Change(), lab.earlier)
    configuration = configuration_for(setup, world, partitions) if change else None
    if for_shards or not plan:
        return SlurmFiles(configuration, None, None, missing)
    kept = setup.submit.short_nodes
    module = module_text(setup, world, partitions, module_settings(plan, world, lab.needs.card_mib, kept))
    return SlurmFiles(configuration, shard_lines(plan, world, kept), module, missing)
