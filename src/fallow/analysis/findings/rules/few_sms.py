"""A GPU reads as busy, but its kernels use almost none of its SMs."""

import polars as pl

from fallow.analysis.findings.base import Rule, if_positive
from fallow.config import Thresholds
from fallow.model.units import counted


class FewSms(Rule):
    name, order = "few_sms", 70
    title = "Busy, but almost no SMs work"
    remedy = "Give each kernel more to do, with larger batches or grids. A GPU that spins in a wait looks the same."

    thin_gpus: int
    thin_busy_pct: float
    thin_sm_pct: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return if_positive("thin_hours")

    def evidence(self) -> str:
        busy = f"For {self.thin_busy_pct:.0f}% of the time, {counted(self.thin_gpus, 'GPU')} read busy"
        return f"{busy} with {self.thin_sm_pct:.1f}% of SMs active."
