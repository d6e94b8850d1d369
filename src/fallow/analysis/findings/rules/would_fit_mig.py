"""The job is too busy to share a GPU, but would fit a MIG instance of it."""

from typing import ClassVar

import polars as pl

from fallow.analysis.findings.base import FIT, KEPT_WAITING, USED_HOURS, USES_ONE_GPU, Rule, c, describe_memory
from fallow.analysis.findings.rules.would_share import WouldShare
from fallow.config import Thresholds
from fallow.sharing.mig import COMPUTE_SLICES, MEMORY_SLICES, MIG_GPUS, PROFILES

# For each number of compute slices, the share of the GPU's memory that the smallest such instance has.
_MEMORY_SHARES = {found.compute: found.memory / MEMORY_SLICES for found in reversed(PROFILES)}


class WouldFitMig(Rule):
    name, order = "would_fit_mig", 130
    title = "Would fit a MIG slice"
    remedy = "Run two or more such commands on one GPU, as fallow pack does, and compare the run time."
    remedies_with: ClassVar = {"mig": "Or try a MIG slice."}
    silenced_by = KEPT_WAITING

    mig_slices_needed: int
    working_sm_pct: float
    gpu_memory_peak_pct: float

    @staticmethod
    def extra_facts() -> dict[str, pl.Expr]:
        """Sized by SM activity while busy, because an instance that suits the mean would slow every burst."""
        memory = FIT * pl.max_horizontal("gpu_memory_peak_pct", "working_bandwidth_pct")
        compute, is_known = FIT * c("working_sm_pct"), c("gpu_memory_peak_pct").is_not_null()
        fitting = (
            pl.when(is_known, compute <= 100 * slices / COMPUTE_SLICES, memory <= 100 * share).then(slices)
            for slices, share in sorted(_MEMORY_SHARES.items())
        )
        return {"mig_slices_needed": pl.coalesce(fitting)}

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        applies = USES_ONE_GPU & c("gpu_model").str.contains(MIG_GPUS) & WouldShare.hours(limits).is_null()
        return pl.when(applies).then(USED_HOURS * (1 - c("mig_slices_needed") / COMPUTE_SLICES))

    def evidence(self) -> str:
        active = f"While busy, {max(1, self.working_sm_pct):.0f}% of its SMs were active"
        fits = f"That fits {self.mig_slices_needed} of the card's 7 slices."
        return f"{active}, and {describe_memory(self.gpu_memory_peak_pct)}. {fits}"
