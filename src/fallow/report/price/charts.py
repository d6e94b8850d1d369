"""The charts of the price forecast."""

from itertools import cycle, product

import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL
from fallow.model.units import HOUR
from fallow.pricing.advice import Pricing
from fallow.report.price.wording import name_of
from fallow.report.render.charts import GREY, INK, Figure, banded, figure

# The other colours have their meanings in the report.
_STYLES = [*product(("solid", "dash"), (INK, "#8a4fa8", "#1d9aa3", "#a06a3c"))]


def forecast_charts(pricing: Pricing) -> dict[str, Figure]:
    """A line for each pool, from today on. Its band spans the assumed responses of users."""
    if not pricing.outlook:
        return {}
    styles = dict(zip((rate.gpu_type for rate in pricing.rates), cycle(_STYLES))) | {CPU_POOL: ("dot", GREY)}
    table = pricing.outlook.periods.with_columns(wait_h=pl.col("mean_wait_s") / HOUR)
    rates = {rate.gpu_type: rate.current_su_per_gpu_hour for rate in pricing.rates}

    def lines(column: str, today: dict[str, float | None]) -> list[Figure]:
        traces, value = [], pl.col(column).round(2)
        for (name,), rows in table.drop_nulls(column).group_by("side", maintain_order=True):
            rows = rows.group_by("period").agg(middle=value.median(), low=value.min(), high=value.max()).sort("period")
            middle, *ends = ([round(today[name] or 0, 2), *rows[part]] for part in ("middle", "low", "high"))
            dash, colour = styles[name]
            traces += banded(name_of(name), [0, *rows["period"]], middle, ends, colour, dash=dash)
        return traces

    across = {"type": "linear", "title": {"text": "Periods from now"}, "dtick": 2}
    duties = lines("duty_pct", {pool.name: pool.duty_pct for pool in pricing.sides})
    waits = lines("wait_h", {pool.name: (pool.mean_wait_s or 0) / HOUR for pool in pricing.sides})
    chart = figure(waits, "Mean wait, hours", across)
    # One overloaded period in the band would flatten every line.
    chart["layout"]["yaxis"]["range"] = [0, 1.2 * max(0.1, *(max(own["y"]) for own in waits if "fill" not in own))]
    return {
        "rate-chart": figure(lines("su_per_gpu_hour", rates), "SU for a GPU-hour", across, showlegend=True),
        "duty-chart": figure(duties, "How full, %", across),
        "wait-chart": chart,
    }
