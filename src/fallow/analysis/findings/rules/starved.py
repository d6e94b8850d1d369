"""The GPUs work in bursts, and wait for much of the time between them."""

import polars as pl

from fallow.analysis.findings.base import Rule, Stall, c
from fallow.config import Thresholds
from fallow.model.units import format_period


class Starved(Rule):
    name, order = "starved", 80
    title = "Starved between bursts"
    remedy = (
        "Prepare the next input while the GPU works: more loader workers with CPUs for them, prefetching, local disks."
    )

    starving: Stall | None
    between_bursts_pct: float | None

    @staticmethod
    def hours(limits: Thresholds) -> pl.Expr:
        """Irregular bursts count too, unless a regular stall of another kind explains the waiting."""
        unexplained = pl.all_horizontal(c("communication_hours", "pause_hours", "lag_hours").is_null())
        irregular = (c("between_bursts_pct") >= limits.starved_pct) & (c("between_bursts_s") >= limits.idle_edge_s)
        irregular &= c("holding_gpus") == 0
        return pl.coalesce("starving_hours", pl.when(unexplained & irregular).then("between_bursts_hours"))

    def evidence(self) -> str:
        if self.starving is None:
            return f"While at work, it did nothing between bursts for {self.between_bursts_pct:.0f}% of the time."
        every, pause = format_period(self.starving["period_s"]), format_period(self.starving["stall_s"])
        share_pct = self.starving["stall_pct"]
        return f"It works in a burst every {every}, and waits for {pause} of that, or {share_pct:.0f}%."
