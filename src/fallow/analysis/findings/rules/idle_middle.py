"""The GPUs were idle for one long stretch that no other rule explains."""

import polars as pl

from fallow.analysis.findings.base import Rule, c, idle_stretch_hours
from fallow.config import Thresholds
from fallow.model.units import format_duration


class IdleMiddle(Rule):
    name, order = "idle_middle", 60
    title = "Idle for a long stretch"
    remedy = "Split the job there, and run the step that needs no GPU in a job without one."

    middle_s: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        unexplained = pl.all_horizontal(c("starving_hours", "pause_hours").is_null()) & (c("holding_gpus") == 0)
        return pl.when(unexplained).then(idle_stretch_hours("middle_s", limits))

    def evidence(self) -> str:
        return f"Partway through, its GPUs were idle for {format_duration(self.middle_s)} on end."
