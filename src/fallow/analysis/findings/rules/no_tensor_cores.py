"""The GPU works hard, but not with its tensor cores."""

import polars as pl

from fallow.analysis.findings.base import Rule, c
from fallow.analysis.findings.bounds import BANDWIDTH_BOUND_PCT, HARD_SM_PCT, KEPT_BUSY_PCT
from fallow.config import Thresholds

# On an H100, kernels without matrix instructions read up to 1.4%.
_UNUSED_PCT = 2


class NoTensorCores(Rule):
    name, order = "no_tensor_cores", 114
    title = "Tensor cores unused"
    remedy = (
        "If it multiplies matrices, try mixed precision or TF32 (in PyTorch, torch.autocast), and check the results. "
        "Other work has no use for tensor cores."
    )
    is_waste = False

    working_sm_pct: float
    working_tensor_pct: float

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """They would not help a GPU that waits for its memory."""
        works_hard = (c("working_busy_pct") >= KEPT_BUSY_PCT) & (c("working_sm_pct") >= HARD_SM_PCT)
        could_gain = (c("working_tensor_pct") < _UNUSED_PCT) & (c("working_bandwidth_pct") < BANDWIDTH_BOUND_PCT)
        return pl.when(c("is_whole"), works_hard, could_gain).then(0)

    def evidence(self) -> str:
        sms = f"While busy, {self.working_sm_pct:.0f}% of its SMs were active"
        return f"{sms}, and its tensor cores {self.working_tensor_pct:.1f}% of the time."
