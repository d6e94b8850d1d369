"""Ending jobs whose GPUs have all been idle for a set time, as `fallow notify` can."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from fallow.model.cluster import Resource
from fallow.model.samples.run_use import IDLE
from fallow.model.units import HOUR
from fallow.replay.changes.base import Change, Sizing, span
from fallow.replay.rebuilding import MAY_CHANGE, count_of, hours_of, in_pieces
from fallow.replay.scenario import Scenario
from fallow.slurm.edits import Edit

c = pl.col
NEEDS_MEASUREMENTS = (
    "it needs measurements of the jobs' GPUs, and the source has none. Run `fallow monitor` on the nodes, or import "
    "dcgm-exporter's samples with `fallow import`, and then study the store. Jobstats' summaries serve in part"
)
_CAUTIOUS_RERUN_PCT = 25
_PLANNED_S = (HOUR, 2 * HOUR, 4 * HOUR, 8 * HOUR)


@dataclass(frozen=True)
class CancelIdle(Change):
    """A job that would have worked again loses what it had done, and runs once more in full. So do `rerun_pct` of the
    other jobs that are ended.
    """

    cancel_idle_s: int
    rerun_pct: int = 0

    order = 2
    subject = "ending idle jobs"
    kind = "policy"
    needs_slurm = False
    addresses = ("never_used", "idle_memory", "idle_tail")
    risk = (
        "This ends jobs, with whatever they were doing on their CPUs. `fallow notify` cancels a job only where "
        "`fallow monitor` runs, and up to half an hour later than the replay does."
    )

    def apply(self, scenario: Scenario, earlier: Scenario) -> Scenario:
        ended = self._ended(scenario)
        again, done = ended.filter("reruns"), ended.filter(~c("reruns"))
        pieces = pl.concat(
            [ended.select("entry_of", nth=0, run_s="cut_s"), again.select("entry_of", nth=1, run_s="run_s")]
        )
        return in_pieces(scenario, pieces.sort("entry_of", "nth")).tallied(
            freed_hours=hours_of(done, (c("run_s") - c("cut_s")) * c("size")),
            lost_hours=hours_of(again, c("cut_s") * c("size")),
            ended_jobs=count_of(ended),
            woken_jobs=count_of(ended.filter("wakes")),
        )

    def _ended(self, scenario: Scenario) -> pl.DataFrame:
        """The jobs that the rule ends, `cut_s` after their start."""
        assert scenario.workload.use
        use, after_s = scenario.workload.use.runs.select("job", "measured_run_s", *IDLE), self.cancel_idle_s
        jobs = scenario.jobs.filter(MAY_CHANGE).select("job", "entry_of", "run_s", "size", "counted", "is_first")
        # A preempted job's measurements are of one of its runs only.
        jobs = jobs.join(use, on="job", maintain_order="left").filter(c("run_s") == c("measured_run_s"))
        wakes_from_s = pl.when(c("first_work_s") > after_s).then(0).when(c("pause_s") > after_s).then("pause_at_s")
        from_s = pl.coalesce(wakes_from_s, pl.when(c("idle_for_s") > after_s).then("idle_from_s"))
        jobs = jobs.with_columns(wakes=wakes_from_s.is_not_null(), cut_s=from_s.cast(pl.Int64) + after_s)
        jobs = jobs.filter(c("cut_s") < c("run_s"))
        return jobs.with_columns(reruns=c("wakes") | (pl.int_range(pl.len()) * self.rerun_pct % 100 < self.rerun_pct))

    @property
    def name(self) -> str:
        return f"end jobs idle for {span(self.cancel_idle_s)}"

    def action(self, resource: Resource) -> str:
        return f"end jobs whose GPUs have been idle for {span(self.cancel_idle_s)}"

    @property
    def assumption(self) -> str:
        return (
            "An ended job comes back only if its GPUs would have worked again, and is then exempted and runs in full "
            f"(range: so do up to {_CAUTIOUS_RERUN_PCT}% of the others)."
        )

    def variants(self) -> tuple[Self, Self]:
        return replace(self, rerun_pct=_CAUTIOUS_RERUN_PCT), self

    @classmethod
    def for_plan(cls, sizing: Sizing) -> Self | None:
        """The time that frees most hours, with each lost hour counted twice, since people lose their work."""

        def worth(change: Self) -> float:
            tally = change.apply(sizing.earlier, sizing.earlier).tally
            return tally["freed_hours"] - 2 * tally["lost_hours"]

        if cls(HOUR).cannot_replay(sizing.earlier):
            return None
        worths = {change: worth(change) for change in map(cls, _PLANNED_S)}
        best = max(worths, key=worths.__getitem__)
        return best if worths[best] > 0 else None

    def cannot_replay(self, today: Scenario) -> str | None:
        return None if today.workload.use and today.workload.use.measured_pct else NEEDS_MEASUREMENTS

    def edits(self, today: Scenario) -> Iterator[Edit]:
        warning_s = self.cancel_idle_s // 2
        for key, seconds in (("warn_idle_after", warning_s), ("cancel_after_warning", self.cancel_idle_s - warning_s)):
            text = f"{seconds // 60}m" if seconds % 60 == 0 else f"{seconds}s"
            yield Edit(
                "settings",
                f'{key} = "{text}"',
                f"# In Fallow's settings, put back the earlier {key}, or take it out if there was none",
            )
