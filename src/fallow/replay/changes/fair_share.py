"""A different PriorityWeightFairshare."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from fallow.model.cluster import Resource
from fallow.replay.changes.base import Sizing, span
from fallow.replay.changes.priority import PriorityChange, points_for, with_age
from fallow.replay.scenario import Scenario


@dataclass(frozen=True)
class FairShareWeight(PriorityChange):
    """The highest fair share is worth `fair_share_s` of waiting."""

    fair_share_s: int

    order = 30
    overrides = ("fair_share",)
    risk = "Fair share needs an association for every user (`sacctmgr show assoc`), and takes a half-life to settle."

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return scenario.with_settings(weight_fair_share=points_for(self.fair_share_s, scenario.scheduling))

    @property
    def name(self) -> str:
        return f"fair share worth {span(self.fair_share_s)}"

    def action(self, resource: Resource) -> str:
        return f"make fair share worth up to {span(self.fair_share_s)} of waiting"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        aged = with_age(sizing.earlier.scheduling)
        today_s = aged.weight_fair_share * aged.max_age_s / aged.weight_age
        spans = [round(today_s * factor) for factor in (0.25, 4)] if today_s else sizing.spans(0.5, 1, 2, 4)
        return list(map(cls, spans)) if has_shares(sizing.earlier) else []


def has_shares(earlier: Scenario) -> bool:
    """Whether fair share can work: jobs have several associations, and any list of them covers nearly all jobs."""
    members = [found.user for found in earlier.site.associations if found.user]
    listed = earlier.jobs.select(pl.col("user").is_in(members).mean()).item() if members else 1
    return earlier.jobs["leaf"].n_unique() > 1 and (listed or 0) >= 0.9
