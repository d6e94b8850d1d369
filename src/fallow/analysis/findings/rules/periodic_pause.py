"""The GPUs pause briefly at regular intervals, and no data moves meanwhile."""

import polars as pl

from fallow.analysis.findings.base import Rule, Stall, describe_stall, if_positive
from fallow.config import Thresholds


class PeriodicPause(Rule):
    name, order = "periodic_pause", 100
    title = "Pauses at regular intervals"
    remedy = "If the pause is a checkpoint, logging or evaluation, do it less often or in the background."

    pause: Stall

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return if_positive("pause_hours")

    def evidence(self) -> str:
        return f"{describe_stall(self.pause)}."
