"""Some of the job's GPUs worked, and the others did not."""

import polars as pl

from fallow.analysis.findings.base import COARSE_SOURCES, Rule, c
from fallow.config import Thresholds


class UnusedGpus(Rule):
    name, order = "unused_gpus", 20
    title = "Uses only some of its GPUs"
    remedy = "Ask for only those that it uses, or start a process on each."

    unused_gpus: int
    seen_gpus: int
    measured_by: str

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return pl.when(c("is_whole"), c("unused_gpus") > 0, c("unused_gpus") < c("seen_gpus")).then("unused_hours")

    def evidence(self) -> str:
        source = COARSE_SOURCES.get(self.measured_by, "")
        return f"{self.unused_gpus} of its {self.seen_gpus} GPUs did next to nothing{source}."
