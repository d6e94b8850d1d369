"""Changes to backfill's SchedulerParameters. Each field is named for the one that it sets."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from fallow.model.cluster import Resource
from fallow.model.units import DAY, HOUR, counted
from fallow.replay.changes.base import Change, Sizing, span
from fallow.replay.scenario import Scenario

_LONGEST_WINDOW_S = 30 * DAY
_BUSIER = (
    "Backfill will keep the controller busier, and the gain needs its cycles to finish. `sdiag` shows how long they "
    "take."
)


class BackfillChange(Change):
    subject = "changes to backfill"

    @property
    def settings(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        return scenario.with_settings(**self.settings)

    @property
    def name(self) -> str:
        return " + ".join(
            f"{name.removesuffix('_s')} {span(value) if name.endswith('_s') else value}"
            for name, value in self.settings.items()
        )

    @classmethod
    def obstacle(cls, sizing: Sizing) -> str | None:
        return None if sizing.earlier.scheduling.backfill else "backfill is switched off"


@dataclass(frozen=True)
class Reservations(BackfillChange):
    """Fewer jobs reserve nodes: only a partition's first few, or only those that have waited."""

    bf_job_part_count_reserve: int | None = None
    bf_min_age_reserve_s: int | None = None

    order = 50

    @property
    def name(self) -> str:
        count = self.bf_job_part_count_reserve
        return f"reserve for {counted(count, 'job')}" if count else super().name

    def action(self, resource: Resource) -> str:
        if count := self.bf_job_part_count_reserve:
            return f"reserve nodes only for a partition's first {'job' if count == 1 else f'{count} jobs'}"
        return f"reserve nodes only for jobs that have waited {span(self.bf_min_age_reserve_s or 0)}"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        return [*map(cls, (1, 2, 4, 16)), *(cls(None, seconds) for seconds in sizing.spans(0.1, 0.25, 0.5))]


@dataclass(frozen=True)
class BackfillWindow(BackfillChange):
    bf_window_s: int
    bf_resolution_s: int | None = None

    order = 60
    risk = _BUSIER

    def action(self, resource: Resource) -> str:
        return f"let backfill look {span(self.bf_window_s)} ahead"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        """Only longer windows: a job that would start beyond the window gets no reservation, and can starve."""
        today = sizing.earlier.scheduling
        longest_s = sizing.earlier.jobs.select(pl.col("limit_s").quantile(0.999)).item()
        windows = (min(_LONGEST_WINDOW_S, -int(-factor * longest_s // DAY) * DAY) for factor in (1, 3))
        # The resolution grows with the window, so that a cycle costs the controller no more.
        return [
            cls(window, min(HOUR, today.bf_resolution_s * -(-window // today.bf_window_s)))
            for window in dict.fromkeys(windows)
            if window > today.bf_window_s
        ]


@dataclass(frozen=True)
class Interval(BackfillChange):
    bf_interval_s: int

    order = 70
    risk = _BUSIER

    def action(self, resource: Resource) -> str:
        return f"run backfill every {span(self.bf_interval_s)}"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        today_s = sizing.earlier.scheduling.bf_interval_s
        return [cls(today_s // 2)] if today_s >= 30 else []


@dataclass(frozen=True)
class Depth(BackfillChange):
    """How many jobs a cycle tests: in all, or of each user."""

    bf_max_job_test: int | None = None
    bf_max_job_user: int | None = None

    order = 80
    risk = _BUSIER

    def action(self, resource: Resource) -> str:
        if self.bf_max_job_test:
            return f"let backfill test {self.bf_max_job_test:,} jobs"
        return f"let backfill test at most {self.bf_max_job_user} jobs of each user"

    @classmethod
    def options(cls, sizing: Sizing) -> list[Self]:
        # Slurm ignores bf_max_job_user when bf_max_job_assoc is set.
        by_association = sizing.earlier.site.option("SchedulerParameters", "bf_max_job_assoc") not in (None, "0")
        by_user = (10, 50) if sizing.has_users and not by_association else ()
        return [cls(min(10**6, 4 * sizing.earlier.scheduling.bf_max_job_test)), *(cls(None, most) for most in by_user)]
