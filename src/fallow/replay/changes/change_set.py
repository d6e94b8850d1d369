"""Changes that are made together."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, TypeVar, get_args

from fallow.replay.changes.base import Change, ChangeKind, all_kinds
from fallow.replay.changes.priority import PriorityChange, weight_scale, with_age
from fallow.replay.policies import POLICIES, SLURM
from fallow.replay.scenario import Scenario
from fallow.slurm import missing
from fallow.slurm.edits import Edit
from fallow.slurm.missing import Missing

Kind = TypeVar("Kind", bound=Change)


@dataclass(frozen=True, init=False)
class ChangeSet:
    """At most one change of each kind; the last one given wins. Each setting is also an attribute."""

    parts: tuple[Change, ...]

    def __init__(self, *parts: Change) -> None:
        by_kind = {type(part): part for part in parts}
        object.__setattr__(self, "parts", tuple(sorted(by_kind.values(), key=lambda part: part.order)))

    def __getattr__(self, setting: str) -> Any:
        if setting not in _unset():
            raise AttributeError(setting)
        return self.as_dict()[setting]

    def as_dict(self) -> dict[str, Any]:
        """The settings of every kind of change, whether it is made or not."""
        return _unset() | {name: value for part in self.parts for name, value in _settings(part)}

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def plus(self, change: Change) -> "ChangeSet":
        return ChangeSet(*self.parts, change)

    def without(self, kind: type[Change]) -> "ChangeSet":
        return ChangeSet(*(part for part in self.parts if not isinstance(part, kind)))

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self.parts)

    @property
    def risks(self) -> list[str]:
        return list(dict.fromkeys(part.risk for part in self.parts if part.risk))

    @property
    def kind(self) -> ChangeKind:
        return min((part.kind for part in self.parts), key=get_args(ChangeKind).index, default="scheduling")

    @property
    def assumptions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.assumption for part in self.parts if part.assumption))

    def variants(self) -> tuple["ChangeSet", ...]:
        """The changes with every assumption cautious, and with every one hopeful. Empty if they assume nothing."""
        sides = zip(*(part.variants() for part in self.parts), strict=True)
        return tuple(ChangeSet(*side) for side in sides) if self.assumptions else ()

    def edits(self, today: Scenario, earlier: Scenario) -> Iterator[Edit]:
        for nth, part in enumerate(self.parts):
            yield from part.edits(today)
            today = part.apply(today, earlier) if nth + 1 < len(self.parts) else today

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        """Return the changed scenario. It runs under the Slurm model, even if `scenario` has a textbook policy."""
        scenario = replace(scenario, policy=POLICIES[SLURM])
        if self.find(PriorityChange):
            # An installed module's points grow with the weights.
            rule = replace(scenario.submit, head_start=scenario.submit.head_start * weight_scale(scenario.scheduling))
            scenario = replace(scenario, scheduling=with_age(scenario.scheduling), submit=rule)
        for part in sorted(self.parts, key=lambda part: not part.applies_first):
            scenario = part.apply(scenario, earlier) if scenario.jobs.height else scenario
        return scenario

    def missing(self, scenario: Scenario) -> tuple[Missing, ...]:
        """The missing settings of all the changes together, so that one more run is enough."""
        if not any(part.needs_slurm for part in self.parts):
            return ()
        return missing.in_order(scenario.site, {found for part in self.parts for found in part.missing(scenario)})


def _names(kind: type[Change]) -> list[str]:
    return [field.name for field in fields(kind) if field.compare]  # type: ignore[arg-type]


def _settings(part: Change) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name in _names(type(part)) if (value := getattr(part, name)) is not None)


@cache
def _unset() -> dict[str, Any]:
    return {name: kind.unset.get(name) for kind in all_kinds() for name in _names(kind)}
