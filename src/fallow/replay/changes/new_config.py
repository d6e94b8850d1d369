"""The site's own edit of its slurm.conf, or of a listing from sacctmgr."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

from fallow.formats.cluster.edited import EditedSite
from fallow.model.cluster import Resource
from fallow.model.units import listed
from fallow.replay.changes import max_time, short_partition
from fallow.replay.changes.base import Change, Sizing, beyond_the_replay
from fallow.replay.rebuilding import chosen_users
from fallow.replay.reconfiguring import reconfigured
from fallow.replay.scenario import Scenario
from fallow.slurm import missing
from fallow.slurm.edits import Edit
from fallow.slurm.missing import Missing
from fallow.slurm.scheduling import Scheduling


@dataclass(frozen=True)
class NewConfig(Change):
    """`new_config` names the files. The assumptions are None unless they lower a time limit or add a partition."""

    new_config: tuple[str, ...]
    edited: EditedSite = field(compare=False, repr=False)
    restart_cost_s: int | None = None
    partition_users_pct: float | None = None

    order = 4
    subject = "an edited configuration"
    kind = "policy"

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        site, old = self.edited.site, scenario.site.scheduling
        # What calibration inferred stays, unless the edit sets it.
        values = {own.name: getattr(site.scheduling, own.name) for own in fields(Scheduling)}
        scenario = scenario.with_settings(**{name: new for name, new in values.items() if new != getattr(old, name)})
        users = chosen_users(scenario, self.partition_users_pct) if self.partition_users_pct else None
        return reconfigured(
            scenario, site, self.edited.cluster, restart_cost_s=self.restart_cost_s or 0, uses_new=users
        )

    @property
    def name(self) -> str:
        return ", ".join(Path(file).name for file in self.new_config)

    def action(self, resource: Resource) -> str:
        return f"apply {listed([Path(file).name for file in self.new_config])}"

    @property
    def assumption(self) -> str | None:
        texts = [
            self.restart_cost_s is not None and max_time.restarts_assumed(self.restart_cost_s),
            self.partition_users_pct and short_partition.USE_ASSUMED,
        ]
        return " ".join(text for text in texts if isinstance(text, str)) or None

    def variants(self) -> tuple[Self, Self]:
        costs = (None, None) if self.restart_cost_s is None else max_time.restart_costs(self.restart_cost_s)
        fewer = self.partition_users_pct and short_partition.CAUTIOUS_USERS_PCT
        return replace(self, restart_cost_s=costs[0], partition_users_pct=fewer), replace(self, restart_cost_s=costs[1])

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        return beyond_the_replay(sizing)

    def missing(self, scenario: Scenario) -> list[Missing]:
        has_commands = any(edit.of == "sacctmgr" for edit in self.edited.edits)
        return [missing.ASSOCIATIONS] if has_commands and not scenario.site.clusters else []

    def edits(self, today: Scenario) -> Iterable[Edit]:
        return self.edited.edits
