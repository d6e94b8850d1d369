"""The GPUs were idle for long before the work began."""

import polars as pl

from fallow.analysis.findings.base import Rule, idle_stretch_hours
from fallow.config import Thresholds
from fallow.model.units import format_duration


class IdleHead(Rule):
    name, order = "idle_head", 40
    title = "Idle at the start"
    remedy = "Download, unpack and compile beforehand, in a job without GPUs."

    head_s: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return idle_stretch_hours("head_s", limits)

    def evidence(self) -> str:
        return f"Its GPUs were idle for {format_duration(self.head_s)} before the work began."
