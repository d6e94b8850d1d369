"""The job was given more GPUs than it asked for, as `--exclusive` does."""

from typing import ClassVar

import polars as pl

from fallow.analysis.findings.base import Rule, c
from fallow.analysis.findings.host import ASKED_GPUS
from fallow.config import Thresholds
from fallow.model.units import HOUR, counted


class ExtraGpus(Rule):
    name, order = "extra_gpus", 175
    title = "Holds more GPUs than it asked for"
    remedy = "Leave out --exclusive, which takes all of a node's GPUs."
    remedies_with: ClassVar = {"gpu_partitions": "If the partition gives out whole nodes, try another."}

    asked_gpus: int
    gpus: int

    @staticmethod
    def extra_facts() -> dict[str, pl.Expr]:
        return {"asked_gpus": ASKED_GPUS}

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """Where the GPUs were measured, only those that stood unused count."""
        extra = c("gpus") - c("asked_gpus")
        extra = (
            pl.when(c("is_whole") & (c("measured_by") != "slurm"))
            .then(extra.clip(upper_bound="unused_gpus"))
            .otherwise(extra)
        )
        return pl.when(c("asked_gpus") > 0, extra > 0).then(extra * c("run_s") / HOUR)

    def evidence(self) -> str:
        return f"It asked for {counted(self.asked_gpus, 'GPU')}, and held {self.gpus}."
