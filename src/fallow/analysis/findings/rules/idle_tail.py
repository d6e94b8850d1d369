"""The GPUs were idle for long after the work ended."""

import polars as pl

from fallow.analysis.findings.base import Rule, idle_stretch_hours
from fallow.config import Thresholds
from fallow.model.units import format_duration


class IdleTail(Rule):
    name, order = "idle_tail", 50
    title = "Idle at the end"
    remedy = "End the job when the GPUs are done, and process the results in a job without them."

    tail_s: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return idle_stretch_hours("tail_s", limits)

    def evidence(self) -> str:
        return f"Its GPUs were idle for {format_duration(self.tail_s)} after the work ended."
