"""A GPU's clocks were held down for much of the run."""

import polars as pl

from fallow.analysis.findings.base import Rule, c
from fallow.config import Thresholds
from fallow.model.units import counted, listed

_REASONS = {
    "power_cap": "the power limit",
    "thermal": "heat",
    "power_brake": "the power supply",
    "hardware": "the hardware's own protection",
    "sync_boost": "other GPUs that it keeps step with",
}


class Throttled(Rule):
    name, order = "throttled", 112
    title = "Throttled"
    remedy = (
        "A GPU that works flat out often meets its power limit. For any other reason, or if the job is slower than "
        "usual, tell the cluster's operators which node it ran on."
    )
    is_waste = False

    throttled_gpus: int
    throttled_pct: float
    throttled_by: str | None
    throttled_clock_mhz: float | None

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """No hours are claimed, since the speed without throttling is unknown."""
        return pl.when(c("throttled_gpus") > 0).then(0)

    def evidence(self) -> str:
        reasons = [_REASONS.get(name, name) for name in (self.throttled_by or "").split(",") if name]
        gpus = counted(self.throttled_gpus, "GPU")
        held = f"For {self.throttled_pct:.0f}% of the time, the clocks of {gpus} were held down"
        clock = f" The mean clock was {self.throttled_clock_mhz:,.0f} MHz." if self.throttled_clock_mhz else ""
        return f"{held}{f' by {listed(reasons)}' if reasons else ''}.{clock}"
