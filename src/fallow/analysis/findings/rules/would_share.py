"""The job uses so little of one GPU that it could share it."""

from typing import ClassVar

import polars as pl

from fallow.analysis.findings.base import (
    COARSE_SOURCES,
    KEPT_WAITING,
    USED_HOURS,
    USES_ONE_GPU,
    Rule,
    c,
    describe_memory,
)
from fallow.config import Thresholds


class WouldShare(Rule):
    name, order = "would_share", 120
    title = "Would fit a shared GPU"
    remedy = "Run several such commands on one GPU at once, as fallow pack does."
    remedies_with: ClassVar = {"shards": "Or ask for a shard.", "mig": "Or ask for a MIG slice."}
    silenced_by = KEPT_WAITING

    working_busy_pct: float
    gpu_memory_peak_pct: float
    measured_by: str

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """Goes by busy time, because a shared GPU switches between processes for every kernel, however small."""
        busy, memory = c("working_busy_pct"), c("gpu_memory_peak_pct")
        is_light = (busy <= limits.light_busy_pct) & (memory <= limits.light_memory_pct)
        return pl.when(USES_ONE_GPU & is_light).then(USED_HOURS * (1 - pl.max_horizontal(busy, memory) / 100))

    def evidence(self) -> str:
        when = "It" if self.measured_by in COARSE_SOURCES else "While at work it"
        return f"{when} was {self.working_busy_pct:.0f}% busy, and {describe_memory(self.gpu_memory_peak_pct)}."
