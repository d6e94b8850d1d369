"""The job works lightly, and would fit a type of GPU with less memory."""

import polars as pl

from fallow.analysis.findings.base import HAS_WHOLE_GPUS, KEPT_WAITING, SHOWS_NEEDS, USED_HOURS, Rule, c
from fallow.config import Thresholds
from fallow.model.units import format_mib


class SmallerGpu(Rule):
    name, order = "smaller_card", 140
    title = "Would fit a smaller card"
    remedy = "Try the smaller type, and leave the large cards to jobs that need their memory."
    silenced_by = KEPT_WAITING

    gpu_memory_peak_mib: int
    gpu_memory_total_mib: int
    smaller_gpu: str
    smaller_gpu_mib: int

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """A job that works its GPU hard would be slower on a smaller one."""
        is_light = c("working_activity_pct") <= limits.light_busy_pct
        applies = SHOWS_NEEDS & HAS_WHOLE_GPUS & (c("unused_gpus") < c("seen_gpus")) & is_light
        return pl.when(applies).then(USED_HOURS * (1 - c("smaller_gpu_mib") / c("gpu_memory_total_mib")))

    def evidence(self) -> str:
        peak, size = format_mib(self.gpu_memory_peak_mib), format_mib(self.gpu_memory_total_mib)
        other = f"{self.smaller_gpu}, with {format_mib(self.smaller_gpu_mib)}"
        return f"It worked lightly, and held at most {peak} of {size}. The cluster also has the {other}."
