"""A run over time: its host as charts, and its GPUs as bytes that the page thins out at each zoom."""

import base64
from typing import Any

import numpy as np
import polars as pl

from fallow.analysis.job.profile import Profile
from fallow.analysis.job.trace import Trace, longest_close_up_ms
from fallow.model.samples.usage import SERIES
from fallow.model.units import HOUR, MINUTE
from fallow.report.render.charts import AMBER, BLUE, GREEN, GREY, Figure, figure, line

_HOST_CHARTS = {
    "cpu": ("Cores", "CPU", pl.col("cpu_cores"), GREEN),
    "memory": ("GiB", "Host memory", pl.col("memory_mib") / 1024, BLUE),
}
# Each view's unit, what divides a value into it, and its series with their names and colours.
_VIEWS = {
    "Activity": ("%", 1, {"busy": ("Busy time", GREY), "sm": ("SM activity", GREEN)}),
    "Memory": ("GiB", 1024, {"memory": ("Memory", BLUE)}),
    "Links": ("GiB/s", 1024, {"pcie": ("PCIe", AMBER), "nvlink": ("NVLink", BLUE)}),
    "Power": ("W", 1, {"power": ("Power", AMBER)}),
}
_TOP_BYTE, _MISSING = 254, 255


def host_figures(profile: Profile) -> dict[str, Figure]:
    """The host's charts, keyed by the id of the HTML element for each. A chart with nothing measured is left out."""
    found = {}
    for key, (unit, name, expression, colour) in _HOST_CHARTS.items():
        values = profile.host_curve.select(expression.cast(pl.Float64).round(3)).to_series()
        if values.count() > 1:
            times = (profile.host_curve["after_s"] / _time_unit(profile.trace)[0]).round(5).to_list()
            curve = line(name, times, values.to_list(), colour, width=1.3)
            found[f"host-{key}"] = _chart(profile.trace, [curve], unit, max(1, 1.05 * max(values.drop_nulls())))
    return found


def packed_trace(profile: Profile) -> dict[str, Any] | None:
    """The trace for the page. A value is one byte, in units of its series' `step`. A layer has a row for each GPU."""
    trace = profile.trace
    peaks = trace.buckets.select(pl.max(f"{name} most").alias(name) for name in SERIES).row(0, named=True)
    steps = {
        n: 0.5 if n in ("sm", "busy") else max(peak, 1) / _TOP_BYTE for n, peak in peaks.items() if peak is not None
    }
    if not steps:
        return None
    count = -(-trace.length_ms // trace.bucket_ms)
    thinned = {
        name: [_packed(trace, trace.buckets, f"{name} {which}", step, 0, count) for which in ("least", "mean", "most")]
        for name, step in steps.items()
    }
    layers = [{"from": 0, "stepMs": trace.bucket_ms, "count": count, "series": thinned}]
    for since, until in trace.windows:
        first, count = since // trace.sample_ms, -(-(until - since) // trace.sample_ms)
        series = {name: [_packed(trace, trace.samples, name, step, first, count)] for name, step in steps.items()}
        layers.append({"from": since, "stepMs": trace.sample_ms, "count": count, "series": series})
    views: dict[str, object] = {}
    for title, (unit, divisor, lines) in _VIEWS.items():
        known = [
            {"key": key, "name": name, "colour": colour, "step": steps[key] / divisor, "divisor": divisor}
            for key, (name, colour) in lines.items()
            if key in steps
        ]
        # The axis reaches at least 1, so that tiny values do not fill the chart.
        top = 102 if unit == "%" else max([1, *(1.05 * peaks[key] / divisor for key in lines if key in steps)])
        views |= {title: {"lines": known, "layout": _chart(trace, [], unit, top)["layout"]}} if known else {}
    shortest_s = profile.periods.select(pl.min("period_s")).item()
    return {
        "lengthMs": trace.length_ms,
        "unitMs": 1000 * _time_unit(trace)[0],
        "layers": layers,
        "views": list(views.items()),
        "gpus": [uuid for _, uuid in trace.gpus],
        "longestCloseUpMs": longest_close_up_ms(trace.gpus),
        "marks": trace.marks_ms,
        "closeUpMs": min(120_000, 1000 * max(10, 12 * (shortest_s or 10))),
    }


def _packed(trace: Trace, rows: pl.DataFrame, column: str, step: float, first: int, count: int) -> str:
    rows = rows.select("gpu", pl.col("at") - first, value=column).drop_nulls()
    rows = rows.filter(pl.col("at").is_between(0, count - 1))
    cells = np.full((len(trace.gpus), count), _MISSING, np.uint8)
    cells[rows["gpu"].to_numpy(), rows["at"].to_numpy()] = (rows["value"].to_numpy() / step).round().clip(0, _TOP_BYTE)
    return base64.b64encode(cells.tobytes()).decode()


def _time_unit(trace: Trace) -> tuple[int, str]:
    run_s = trace.length_ms / 1000
    return (HOUR, " h") if run_s > 5 * HOUR else (MINUTE, " min") if run_s > 5 * MINUTE else (1, " s")


def _chart(trace: Trace, lines: list[Figure], unit: str, top: float) -> Figure:
    scale, suffix = _time_unit(trace)
    across = {"type": "linear", "range": [0, trace.length_ms / 1000 / scale], "ticksuffix": suffix, "fixedrange": False}
    chart = figure(lines, unit, across, showlegend=True, margin={"l": 56, "r": 10, "t": 24, "b": 24})
    chart["layout"]["yaxis"] |= {"range": [0, top], "automargin": False}
    return chart
