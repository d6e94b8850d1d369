"""The charts of the price forecast."""

from itertools import product

import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.model.units import HOUR
from fallow.pricing.advice import Pricing
from fallow.report.cluster.charts import GREY, INK, SILVER, Figure, figure, line


def forecast_charts(pricing: Pricing) -> dict[str, Figure]:
    """The price forecast's charts, for the most common GPU type and the pool that it is balanced against."""
    if not pricing.outlook:
        return {}
    table = pricing.outlook.periods.with_columns(wait_h=pl.col("mean_wait_s") / HOUR)
    colours = dict(zip(pricing.outlook.elasticities, (SILVER, GREY, INK), strict=True))
    is_own = pl.col("side") == table["side"][0]
    is_other = pl.col("side") == CPU_POOL if CPU_POOL in table["side"] else ~is_own

    def lines(column: str, pools: dict[str, pl.Expr]) -> list[Figure]:
        traces = []
        for (elasticity, colour), (dash, chosen) in product(colours.items(), pools.items()):
            rows = table.filter(chosen, elasticity=elasticity).group_by("period").agg(pl.mean(column).round(2))
            x, y = (values.to_list() for values in rows.sort("period"))
            traces.append(line(f"{10 * elasticity:g}%", x, y, colour, dash=dash) | {"showlegend": dash == "solid"})
        return traces

    across, both = {"type": "linear", "title": {"text": "Period"}}, {"solid": is_own, "dot": is_other}
    return {
        "rate-chart": figure(lines("su_per_gpu_hour", {"solid": is_own}), "SU per GPU-hour", across),
        "duty-chart": figure(lines("duty_pct", both), "Duty cycle, %", across),
        "wait-chart": figure(lines("wait_h", both), "Mean wait, hours", across),
    }
