"""PriorityWeightJobSize with PriorityFavorSmall."""

from dataclasses import dataclass
from typing import Self

from fallow.model.cluster import Resource
from fallow.replay.changes.base import Sizing, span
from fallow.replay.changes.priority import PriorityChange, points_for
from fallow.replay.scenario import Scenario


@dataclass(frozen=True)
class SizeWeight(PriorityChange):
    """The smallest size is worth `small_first_s` of waiting."""

    small_first_s: int

    order = 40
    overrides = ("size",)

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return scenario.with_settings(weight_size=points_for(self.small_first_s, scenario.scheduling), favor_small=True)

    @property
    def name(self) -> str:
        return f"size weight worth {span(self.small_first_s)}"

    def action(self, resource: Resource) -> str:
        return f"make a small size worth up to {span(self.small_first_s)} of waiting"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        return list(map(cls, sizing.spans(0.5, 2)))
