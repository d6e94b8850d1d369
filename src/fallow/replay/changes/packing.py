"""Packing jobs onto nodes that are partly used: bf_busy_nodes, and no CR_LLN."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from fallow.model.cluster import Resource
from fallow.replay.changes.base import NEEDS_NODES, Change, Sizing
from fallow.replay.scenario import Scenario
from fallow.slurm import missing
from fallow.slurm.missing import Missing
from fallow.slurm.site import Site

# Before this version, scontrol hides a part of SelectTypeParameters.
_SHOWN_WHOLE_SINCE = (24, 5, 4)


@dataclass(frozen=True)
class Packing(Change):
    packing: bool = True

    order = 90
    subject = "packing onto partly used nodes"
    unset: ClassVar = {"packing": False}

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return scenario.with_settings(bf_busy_nodes=True, least_loaded=False)

    @property
    def name(self) -> str:
        return "packing"

    def action(self, resource: Resource) -> str:
        return "pack jobs and reservations onto nodes that are in use"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        today = sizing.earlier.scheduling
        return [cls()] if today.least_loaded or not today.bf_busy_nodes else []

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        return NEEDS_NODES if sizing.earlier.pooled else None

    def missing(self, scenario: Scenario) -> Iterator[Missing]:
        site = scenario.site
        if site.scheduling.least_loaded and site.is_from_scontrol and (site.version or ()) < _SHOWN_WHOLE_SINCE:
            yield missing.SLURM_CONF

    def slurm_conf(self, site: Site) -> dict[str, str]:
        kept = (item for item in site.list_setting("SelectTypeParameters") if item.upper() != "CR_LLN")
        return {"SelectTypeParameters": ",".join(kept)} if site.scheduling.least_loaded else {}
