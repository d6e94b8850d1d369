"""A cap on what each user holds at once: MaxTRESPerUser in each QOS."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.units import counted
from fallow.replay.changes.base import Change, QosLimit, Sizing
from fallow.replay.rebuilding import without
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.columns import TRES_NAMES
from fallow.slurm import missing
from fallow.slurm.missing import Missing, unlisted

_HETEROGENEOUS = pl.col("job_id").str.extract(r"^(.*)\+")


@dataclass(frozen=True)
class UserCap(Change):
    """`user_cap` is in units of the main resource."""

    user_cap: int

    order = 110
    subject = "a cap for each user"
    risk = (
        "A job that is larger than the cap would wait until you raise it, or be rejected in a QOS with `DenyOnLimit`."
    )

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        size, is_part = pl.col("size").floor(), pl.col("job_id").str.contains("+", literal=True).fill_null(False)
        if scenario.jobs.select(is_part.any()).item():
            whole = (size * pl.col("is_first") * pl.col("job").is_not_null()).sum().over(_HETEROGENEOUS)
            size = pl.when(is_part).then(whole).otherwise(size)
        too_large = (size > self.user_cap) & ~pl.col("resumes")
        return replace(without(scenario, too_large), user_cap=self.user_cap)

    @property
    def name(self) -> str:
        return f"cap of {self.user_cap} per user"

    def action(self, resource: Resource) -> str:
        return f"cap each user at {counted(self.user_cap, RESOURCE_NOUNS[resource])}"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        if not _applies(sizing):
            return []
        capacity, scope = sizing.earlier.cluster.total(sizing.earlier.resource) or 0, sizing.scope
        # Slurm would never start a job that is larger than the cap. A heterogeneous one's parts count together.
        sizes = scope.jobs.filter(~pl.col("never_fits")).select(
            "job_id", _HETEROGENEOUS.alias("whole"), size=scope.size
        )
        parts = sizes.drop_nulls("whole").unique("job_id").group_by("whole").agg(pl.sum("size"))
        largest = pl.concat([sizes["size"], parts["size"]]).to_frame().select(pl.max("size")).item() or 0
        return [cls(cap) for share in (0.25, 0.5, 0.75) if (cap := int(share * capacity)) >= largest]

    @classmethod
    def for_plan(cls, sizing: Sizing) -> Self | None:
        return next(iter(cls.options(sizing)), None)

    def cannot_replay(self, today: Scenario) -> str | None:
        if not today.jobs["user"].count():
            return "the log names no users"
        return None if today.resource in TRES_NAMES else "the log does not give jobs' sizes"

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        if not _applies(sizing):
            return None
        if sizing.scope.only_partitions:
            return "it would also bind in the partitions that were left out"
        too_large = None if cls.options(sizing) else "single jobs take over three quarters of the cluster"
        return cap_obstacle(sizing.earlier) or too_large

    def missing(self, scenario: Scenario) -> Iterator[Missing]:
        yield from unlisted(scenario.site, qos=("maxtrespu", "flags"), partitions=True)
        if not scenario.site.clusters:
            yield missing.ASSOCIATIONS

    def qos_limits(self, scenario: Scenario) -> Iterator[QosLimit]:
        """The new limit for each QOS that jobs used and that has no stricter cap."""
        tres, used = TRES_NAMES[scenario.resource], set(scenario.jobs["qos"].unique().str.to_lowercase())
        for name, qos in scenario.site.qos.items():
            old = qos.per_user.get(tres, -1)
            if used & {name, None} and not 0 <= old <= self.user_cap:
                yield QosLimit(name, f"MaxTRESPerUser={tres}", old, self.user_cap)


def _applies(sizing: Sizing) -> bool:
    return sizing.has_users and sizing.earlier.resource in TRES_NAMES


def cap_obstacle(scenario: Scenario) -> str | None:
    site, tres = scenario.site, TRES_NAMES[scenario.resource]
    of_partitions = {partition.qos for partition in site.partitions.values()}
    if not site.enforces_limits:
        return "AccountingStorageEnforce does not include limits"
    if tres == "gres/gpu" and scenario.cluster.has_mig:
        return "Slurm would count each MIG slice as a whole GPU"
    if len(site.clusters) > 1:
        return "other clusters share the accounting database, and with it each QOS"
    if any("relative" in qos.listed.get("flags", "").lower() for qos in site.qos.values()):
        return "a QOS states its caps as percentages"
    # Of two QOS that cap a job, only one counts, and it need not be the stricter.
    if any(tres in qos.per_user for name, qos in site.qos.items() if name in of_partitions):
        return "a partition's QOS already sets one"
    if of_partitions & set(scenario.jobs["qos"].drop_nulls().unique().str.to_lowercase()):
        return "a QOS serves both jobs and a partition, where its cap would replace stricter ones"
    if len(site.qos) > 1 and scenario.jobs["qos"].has_nulls():
        return "the log does not name each job's QOS"
    is_tracked = tres in map(str.lower, site.list_setting("AccountingStorageTRES"))
    if site.is_complete and tres == "gres/gpu" and not is_tracked:
        return "AccountingStorageTRES does not include gres/gpu"
    return None
