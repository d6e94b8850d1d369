"""The job took so much of a node's CPUs or memory that its other GPUs stood free."""

from typing import ClassVar

import polars as pl

from fallow.analysis.findings.base import Rule, c, if_positive
from fallow.config import Thresholds
from fallow.model.units import HOUR, counted


class StrandsGpus(Rule):
    name, order = "strands_gpus", 170
    title = "Strands the node's other GPUs"
    remedy = "Ask for CPUs and memory in proportion to GPUs."
    remedies_with: ClassVar = {"cpu_nodes": "Or do the CPU work on a node without GPUs."}

    node_share_pct: float
    stranded_by: str
    gpus_a_node: float
    node_gpus: int
    cramped_gpus: float
    stranded_gpus: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        return if_positive("stranded_gpus") * c("run_s") / HOUR

    def evidence(self) -> str:
        took = f"{self.node_share_pct:.0f}% of a node's {self.stranded_by}"
        gpus = f"{self.gpus_a_node:.3g} of its {self.node_gpus} GPUs"
        left = f"which left too little for {counted(self.cramped_gpus, 'other')}"
        free = f" On average, {self.stranded_gpus:.2g} stood free." if self.stranded_gpus < self.cramped_gpus else ""
        return f"It took {took} for {gpus}, {left}.{free}"
