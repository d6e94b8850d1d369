"""A higher PriorityWeightAge, beside the site's other weights."""

from dataclasses import dataclass, replace
from typing import Self

from fallow.model.cluster import Resource
from fallow.replay.changes.base import Sizing
from fallow.replay.changes.priority import MOST_POINTS, PriorityChange
from fallow.replay.scenario import Scenario


@dataclass(frozen=True)
class AgeWeight(PriorityChange):
    age_factor: int

    order = 20
    # The other priority changes compute their points from the weight of age.
    applies_first = True

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        weight = min(MOST_POINTS, scenario.scheduling.weight_age * self.age_factor)
        return scenario.with_settings(weight_age=weight)

    @property
    def name(self) -> str:
        return f"age weight {self.age_factor}x"

    def action(self, resource: Resource) -> str:
        return f"make age count {self.age_factor} times as much"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        return [cls(4), cls(16)] if replace(sizing.earlier.scheduling, weight_age=0).has_weights else []
