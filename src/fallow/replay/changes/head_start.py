"""A head start for small, short jobs: a negative nice value from the submit module."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import ClassVar, Self

import polars as pl

from fallow.model.cluster import Resource
from fallow.replay.changes.base import ROUND_S, Sizing, span
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.overriding import outranked, smallest_steps
from fallow.replay.changes.priority import PriorityChange, points_for
from fallow.replay.prediction import PREDICTORS
from fallow.replay.scenario import Scenario

# The head start falls to nothing at this quantile of a job's share of the cluster times its run time.
_LARGE = 0.99
_BY = {"limit": "time limit", "last-two": "last two runs", "learned": "prediction", "exact": "true run time"}
_IN_WORDS = {"limit": "time limit", "last-two": "the user's last two run times", "learned": "predicted run time"}


@dataclass(frozen=True)
class HeadStart(PriorityChange):
    """The smallest job queues as if it had waited `head_start_s` already. `predictor` says how long a job will run."""

    head_start_s: int
    predictor: str = "limit"

    order = 10
    unset: ClassVar = {"predictor": "limit"}
    overrides = ("size",)
    risk = "Some people will split jobs to gain the head start."

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        rule = replace(scenario.submit, predictor=self.predictor)
        area = pl.col("share") * rule.expected_s()
        large_s = earlier.jobs.drop_nulls("job").select(area.quantile(_LARGE)).item()
        points = points_for(self.head_start_s, scenario.scheduling)
        return replace(scenario, submit=replace(rule, head_start=points, large_s=float(f"{large_s or 1:.3g}")))

    @property
    def name(self) -> str:
        return f"head start {span(self.head_start_s)} by {_BY[self.predictor]}"

    def action(self, resource: Resource) -> str:
        by = _IN_WORDS[self.predictor]
        return f"give small, short jobs a head start of up to {span(self.head_start_s)} (by size and {by})"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        earlier = sizing.earlier
        spans = [below_max_age(earlier, seconds) for seconds in sizing.spans(0.125, 0.25, 0.5, 1, 1.5, 2, 3, 5)]
        spans += [seconds for seconds in tie_breaking(earlier) if seconds < max(spans) and smallest_steps(earlier)]
        return [cls(seconds, predictor) for seconds in dict.fromkeys(spans) for predictor in PREDICTORS]


def below_max_age(earlier: Scenario, seconds: int) -> int:
    """Age stops counting at PriorityMaxAge. A longer head start could keep a large job waiting for ever."""
    return min(seconds, max((round_s for round_s in ROUND_S if round_s < earlier.scheduling.max_age_s), default=30))


def tie_breaking(earlier: Scenario) -> list[int]:
    """The longest head start, if any, that is too small to outweigh a step in the site's own priorities."""
    spans = (seconds for seconds in reversed(ROUND_S) if seconds < earlier.scheduling.max_age_s)
    return list(islice((seconds for seconds in spans if not outranked(ChangeSet(HeadStart(seconds)), earlier)), 1))
