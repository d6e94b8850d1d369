"""Charts of a job's GPUs and host over time."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from fallow.analysis.watched import Watched
from fallow.model.units import HOUR, MINUTE
from fallow.report.charts import AMBER, BLUE, GREEN, GREY, Figure, figure

# For each chart of a GPU: its unit, and each line's name, values and colour.
_GPU_CHARTS = {
    "activity": ("%", (("Busy time", pl.col("busy_pct"), GREY), ("SM activity", pl.col("sm_active_pct"), GREEN))),
    "memory": ("GiB", (("Memory", pl.col("memory_peak_mib") / 1024, BLUE),)),
    "links": (
        "GiB/s",
        (
            ("PCIe", (pl.col("pcie_tx_mib_s") + pl.col("pcie_rx_mib_s")) / 1024, AMBER),
            ("NVLink", (pl.col("nvlink_tx_mib_s") + pl.col("nvlink_rx_mib_s")) / 1024, BLUE),
        ),
    ),
}
_HOST_CHARTS = {
    "cpu": ("Cores", (("CPU", pl.col("cpu_cores"), GREEN),)),
    "memory": ("GiB", (("Host memory", pl.col("memory_mib") / 1024, BLUE),)),
}


def watched_figures(watched: Watched, gpus: Sequence[dict[str, Any]]) -> dict[str, Figure]:
    """By the id of the element that shows each. A chart with nothing measured is left out."""
    curves = {f"gpu{nth}": watched.curves.filter(node=g["node"], gpu_uuid=g["gpu_uuid"]) for nth, g in enumerate(gpus)}
    found = {
        f"{owner}-{name}": _chart(curve, watched.run_s, *chart)
        for owner, curve in (*curves.items(), ("host", watched.host_curve))
        for name, chart in (_HOST_CHARTS if owner == "host" else _GPU_CHARTS).items()
    }
    return {name: chart for name, chart in found.items() if chart["data"]}


def _chart(curve: pl.DataFrame, run_s: float, unit: str, lines: Sequence[tuple[str, pl.Expr, str]]) -> Figure:
    scale, suffix = (HOUR, " h") if run_s > 5 * HOUR else (MINUTE, " min") if run_s > 5 * MINUTE else (1, " s")
    traces = []
    for name, expression, colour in lines:
        values = curve.select(expression.cast(pl.Float64).round(3)).to_series()
        if values.count() > 1:
            filled = (
                {"fill": "tozeroy", "fillcolor": f"{colour}33"} if values.null_count() == 0 and colour != GREY else {}
            )
            times = (curve["after_s"] / scale).round(4).to_list()
            line = {"color": colour, "width": 1.3}
            traces.append({"name": name, "x": times, "y": values.to_list(), "mode": "lines", "line": line, **filled})
    across = {"type": "linear", "range": [0, run_s / scale], "ticksuffix": suffix, "fixedrange": False}
    chart = figure(traces, unit, across, showlegend=True)
    highest = max((value for trace in traces for value in trace["y"] if value), default=0)
    # A floor under the scale keeps a trickle from looking like a flood.
    chart["layout"]["yaxis"]["range"] = [0, 102 if unit == "%" else max(1, highest * 1.05)]
    return chart
