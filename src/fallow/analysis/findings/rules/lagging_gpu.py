"""At regular intervals, the job's other GPUs wait for the same one."""

import polars as pl

from fallow.analysis.findings.base import Rule, Stall, if_positive
from fallow.config import Thresholds
from fallow.model.units import format_period


class LaggingGpu(Rule):
    name, order = "lagging_gpu", 110
    title = "One GPU holds the others up"
    remedy = "Share the work out evenly. If it is the same card in other jobs too, tell the cluster's operators."

    lag: Stall

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return if_positive("lag_hours")

    def evidence(self) -> str:
        node = self.lag["lagging_node"]
        gpu = f"GPU {self.lag['lagging_gpu_index']}" + (f" of {node}" if node else "")
        every, pause = format_period(self.lag["period_s"]), format_period(self.lag["stall_s"])
        return f"Every {every} the other GPUs stall for {pause}, while {gpu} works on for some or all of that."
