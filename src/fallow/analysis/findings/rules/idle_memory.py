"""A GPU held data in its memory, but was idle nearly all the time."""

import polars as pl

from fallow.analysis.findings.base import COARSE_SOURCES, Rule, if_positive
from fallow.config import Thresholds
from fallow.model.units import counted, format_mib


class IdleMemory(Rule):
    name, order = "idle_memory", 30
    title = "Holds memory while idle"
    remedy = "End the job when its work is done, and do steps that need no GPU in a job without one."

    holding_gpus: int
    holding_mib: float
    holding_idle_pct: float | None
    measured_by: str

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return if_positive("holding_hours")

    def evidence(self) -> str:
        gpus, held = counted(self.holding_gpus, "GPU"), format_mib(self.holding_mib)
        if self.measured_by in COARSE_SOURCES:
            return f"{gpus} held up to {held}, and did next to nothing{COARSE_SOURCES[self.measured_by]}."
        return f"{gpus} held {held} on average, and did nothing for {self.holding_idle_pct:.0f}% of the time."
