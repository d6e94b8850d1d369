"""Letting light jobs share GPUs. `recommend.search.sharing` chooses the plans, so this change has no options."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from fallow.model.cluster import Resource
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.replay.changes.base import Change, missing_nodes
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.needs import LIGHT_PCTS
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
    addresses = ("would_share", "would_fit_mig", "few_sms")

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return replace(scenario, sharing=self.sharing)

    @property
    def name(self) -> str:
        return self.sharing.name

    def action(self, resource: Resource) -> None:
        """None, because only the replay tells how many GPUs are shared."""

    @property
    def assumption(self) -> str | None:
        if self.sharing.light_pct is None:
            return None
        low, *_, high = LIGHT_PCTS
        return f"{self.sharing.light_pct}% of users' series of jobs are light (range: {low} to {high}%)."

    def variants(self) -> tuple[Self, Self]:
        if self.sharing.light_pct is None:
            return self, self
        low, *_, high = (replace(self, sharing=replace(self.sharing, light_pct=pct)) for pct in LIGHT_PCTS)
        return low, high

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


def with_profile(plan: SharingPlan, today: Scenario, notices: list[Notice]) -> SharingPlan:
    """Checks the plan. If the log has too few measurements, jobs' GPU use is drawn from an assumed profile."""
    needs = today.workload.needs
    if not needs or needs.measured_pct is None or not today.cluster.whole_gpus:
        raise InputError("--share needs a cluster with GPUs, and jobs that asked for one.")
    if today.cluster.shards_per_gpu:
        raise InputError("--share cannot be used on a cluster that already has shards.")
    if plan.light_pct is None and not needs.is_measured:
        plan = replace(plan, light_pct=LIGHT_PCTS[1])
        text = f"Only {needs.measured_pct:.0f}% of one-GPU hours were measured, so jobs' use of their cards is drawn"
        notices.append(Notice("warning", f"{text}, with {plan.light_pct}% of series light. A report gives a range."))
    return plan
