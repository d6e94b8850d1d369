"""Letting light jobs share GPUs. `recommend.search.sharing` chooses the plans, so this change has no options."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fallow.model.cluster import Resource
from fallow.replay.changes.base import Change, missing_nodes
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.plan import SharingPlan
from fallow.slurm import missing
from fallow.slurm.missing import Missing, unlisted
from fallow.slurm.site import Site

# In older Slurm, a GPU and its shards could go to different jobs, and an exclusive job crashed the controller.
SOUND_SHARDS_SINCE = (23, 11, 7)


@dataclass(frozen=True)
class ShareGpus(Change):
    sharing: SharingPlan

    order = 120
    subject = "sharing GPUs"

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return replace(scenario, sharing=self.sharing)

    @property
    def name(self) -> str:
        return self.sharing.name

    def action(self, resource: Resource) -> None:
        """None, because only the replay tells how many GPUs are shared."""

    def missing(self, scenario: Scenario) -> Iterator[Missing]:
        site = scenario.site
        yield from missing_nodes(scenario)
        if (site.version or ()) < SOUND_SHARDS_SINCE:
            yield missing.VERSION
        yield from unlisted(site, qos=("mintres",) if site.enforces_limits else (), partitions=True)


def shard_obstacle(site: Site) -> str | None:
    if site.version and site.version < SOUND_SHARDS_SINCE[: len(site.version)]:
        return "shards need Slurm 23.11.7 or later: older ones can give a GPU out twice, or crash"
    if "cons_tres" not in (site.lines.get("selecttype") or "cons_tres").lower():
        return "shards need SelectType=select/cons_tres"
    plugins = [item.lower().removeprefix("job_submit/") for item in site.list_setting("JobSubmitPlugins")]
    return "another submit plugin runs after lua, and may move a job" if "lua" in plugins[:-1] else None
