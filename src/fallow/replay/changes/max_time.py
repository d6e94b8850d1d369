"""A shorter MaxTime in every partition. Longer jobs run in pieces."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from fallow.model.cluster import Resource
from fallow.model.units import DAY, MINUTE, slurm_duration
from fallow.replay.changes.base import Change, Sizing, beyond_the_replay, span
from fallow.replay.reconfiguring import within_limits
from fallow.replay.scenario import Scenario
from fallow.slurm.edits import Edit, set_in_record
from fallow.slurm.missing import Missing, unlisted

RESTART_COST_S = 10 * MINUTE
_PLANNED_S = (7 * DAY, 3 * DAY, 2 * DAY, DAY)
# A plan tries the longest limit that at least this share of the hours is in jobs beyond.
_PLANNED_SHARE = 0.15


@dataclass(frozen=True)
class MaxTime(Change):
    max_time_s: int
    restart_cost_s: int = RESTART_COST_S

    order = 6
    subject = "a shorter MaxTime"
    kind = "policy"
    risk = (
        "A job that cannot save its progress could no longer run. Jobs that are queued with a longer limit would wait "
        "for ever, so announce the change, and let them start first."
    )

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        site = scenario.site
        exempt = [name for name, qos in site.qos.items() if "partitiontimelimit" in qos.flags]
        most_s = pl.when(~pl.col("qos").str.to_lowercase().is_in(exempt).fill_null(False)).then(self.max_time_s)
        limited = scenario.with_jobs(scenario.jobs.with_columns(most_s=most_s.cast(pl.Int64)))
        partitions = {
            name: replace(own, max_time_s=min(self.max_time_s, own.max_time_s or self.max_time_s))
            for name, own in site.partitions.items()
        }
        return replace(within_limits(limited, self.restart_cost_s), site=replace(site, partitions=partitions))

    @property
    def name(self) -> str:
        return f"MaxTime {span(self.max_time_s)}"

    def action(self, resource: Resource) -> str:
        return f"limit every run to {span(self.max_time_s)}"

    @property
    def assumption(self) -> str:
        return restarts_assumed(self.restart_cost_s)

    def variants(self) -> tuple[Self, Self]:
        cautious, hopeful = restart_costs(self.restart_cost_s)
        return replace(self, restart_cost_s=cautious), replace(self, restart_cost_s=hopeful)

    @classmethod
    def for_plan(cls, sizing: Sizing) -> Self | None:
        held, jobs = pl.col("size") * pl.col("run_s"), sizing.earlier.jobs
        shares = {
            most: jobs.select(held.filter(pl.col("run_s") > most).sum() / held.sum()).item() for most in _PLANNED_S
        }
        return next((cls(most_s) for most_s, share in shares.items() if share >= _PLANNED_SHARE), None)

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        return beyond_the_replay(sizing)

    def missing(self, scenario: Scenario) -> Iterator[Missing]:
        return unlisted(scenario.site, partitions=True)

    def edits(self, today: Scenario) -> Iterator[Edit]:
        used = today.cluster.partitions or today.site.partitions.keys()
        for name, own in today.site.partitions.items():
            if name in used and not (own.max_time_s and own.max_time_s <= self.max_time_s):
                old = own.lines.get("maxtime", "UNLIMITED")
                yield set_in_record(f"PartitionName={name}", "MaxTime", old, slurm_duration(self.max_time_s))


def restart_costs(cost_s: int) -> tuple[int, int]:
    return 3 * cost_s, cost_s // 2


def restarts_assumed(cost_s: int) -> str:
    high, low = map(span, restart_costs(cost_s))
    cost = f"a restart costs {span(cost_s)} (range: {low} to {high})"
    return f"Users lower their limits, longer jobs save their progress, and {cost}."
