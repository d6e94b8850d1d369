"""None of the job's GPUs did any work."""

import polars as pl

from fallow.analysis.findings.base import COARSE_SOURCES, Rule, c
from fallow.config import Thresholds
from fallow.model.units import HOUR, counted, format_duration


class NeverUsed(Rule):
    name, order = "never_used", 10
    title = "Never used the GPU"
    remedy = "Check that the program was built for the GPU and finds it, or ask for none."

    seen_gpus: int
    gpu_equivalents: float
    unused_hours: float
    measured_by: str

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return pl.when(c("is_whole"), c("unused_gpus") == c("seen_gpus"), ~c("holds_memory")).then("unused_hours")

    def evidence(self) -> str:
        lasted, gpus = format_duration(self.unused_hours * HOUR / self.gpu_equivalents), counted(self.seen_gpus, "GPU")
        return f"In {lasted}, {gpus} did next to nothing{COARSE_SOURCES.get(self.measured_by, '')}."
