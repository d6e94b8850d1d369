"""Slurm stopped the job at its time limit."""

import polars as pl

from fallow.analysis.findings.base import Rule, c
from fallow.config import Thresholds
from fallow.model.units import format_duration


class TimedOut(Rule):
    name, order = "timed_out", 160
    title = "Timed out"
    remedy = "Ask for more time, or save progress before the limit: --signal=B:USR1@300 gives five minutes' notice."
    # Many such jobs save their progress, and the next job goes on from there.
    is_waste = False

    run_s: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return pl.when("timed_out").then(c("gpu_hours").fill_null(0))

    def evidence(self) -> str:
        return f"It was stopped after {format_duration(self.run_s)}, and lost whatever it had not saved."
