"""More or less load: the same jobs, arriving faster or more slowly."""

from dataclasses import dataclass

from fallow.model.cluster import Resource
from fallow.replay.changes.base import Change
from fallow.replay.scenario import Scenario


@dataclass(frozen=True)
class Load(Change):
    """`load_pct` is the change: 20 is a fifth more."""

    load_pct: float

    order = 1
    subject = "more or less load"
    kind = "workload"
    needs_slurm = False

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return scenario.loaded(1 + self.load_pct / 100) if self.load_pct else scenario

    @property
    def name(self) -> str:
        return f"{abs(self.load_pct):g}% {'less' if self.load_pct < 0 else 'more'} load"

    def action(self, resource: Resource) -> str:
        return f"take {self.name}"
