"""The job completed in a small part of its time limit."""

import polars as pl

from fallow.analysis.findings.base import Rule, c
from fallow.config import Thresholds
from fallow.model.units import format_duration


class LongLimit(Rule):
    name, order = "long_limit", 150
    title = "Time limit far too long"
    remedy = "Ask for less time. A job with a short limit fits gaps in the schedule, and starts sooner."
    is_waste = False

    time_limit_s: int
    run_s: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """No hours are at stake, because a job gives its GPUs back when it ends."""
        is_short = 100 * c("run_s") < limits.long_limit_pct * c("time_limit_s")
        is_far = c("time_limit_s") - c("run_s") >= limits.long_limit_s
        return pl.when(c("state") == "COMPLETED", is_short, is_far).then(0)

    def evidence(self) -> str:
        return f"It asked for {format_duration(self.time_limit_s)}, and was done in {format_duration(self.run_s)}."
