"""Usage over time."""

import polars as pl

from fallow.model.units import HOUR
from fallow.report.render.charts import BLUE, GREEN, RED, SLATE, Figure, figure

c = pl.col


def trend_charts(rows: pl.DataFrame) -> dict[str, tuple[str, Figure]]:
    """Each chart's title and figure, by its id. `rows` have one day or month each. What is unknown has no chart."""
    has_gpus, wasted = bool(rows["gpu_hours"].sum()), c("wasted_gpu_hours")
    held = {
        "Wasted": (wasted, RED),
        "Held, and not seen to be wasted" if rows["wasted_gpu_hours"].count() else "Held": (
            c("gpu_hours") - wasted.fill_null(0),
            GREEN,
        ),
    }
    charts = {
        "use": ("Use and waste", "GPU-hours", held)
        if has_gpus
        else ("Use", "CPU-hours", {"Held": (c("cpu_hours"), GREEN)}),
        "waits": ("Mean wait", "Hours", {"Mean wait": (c("mean_wait_s") / HOUR, BLUE)}),
        "bill": ("Billed", "Service units", {"Billed": (c("billing_su"), SLATE)}),
    }
    is_daily = rows["name"].str.len_bytes().max() == len("2026-01-31")
    across: Figure = {"type": "date", "tickformat": "%-d %b" if is_daily else "%b %Y"}
    if rows.height < 8:
        across |= {"dtick": 86_400_000 if is_daily else "M1"}
    found = {}
    for key, (title, unit, series) in charts.items():
        bars = [
            {
                "type": "bar",
                "name": name,
                "x": rows["name"].to_list(),
                "y": values.to_list(),
                "marker": {"color": colour},
            }
            for name, (made, colour) in series.items()
            if (values := rows.select(made.round(3)).to_series()).count()
        ]
        if bars:
            found[f"trend-{key}"] = title, figure(bars, unit, across, barmode="stack", showlegend=len(bars) > 1)
    return found
