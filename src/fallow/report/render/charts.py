"""The parts of every Plotly figure. Plotly reads tags in its labels, so a name from a log must be escaped."""

from collections.abc import Sequence
from html import escape
from typing import Any

Figure = dict[str, Any]
GREEN, AMBER, BLUE, RED, GREY, INK = "#3b7d5e", "#e3a12f", "#3d6fa8", "#b9482f", "#8d949b", "#22282d"
SILVER, SLATE, PALE = "#b9bec3", "#59626a", "#cfdfd6"


def line(name: str, x: Sequence[object], y: Sequence[object], colour: str, **style: object) -> Figure:
    return {"name": name, "x": x, "y": y, "mode": "lines", "line": {"color": colour, **style}}


def banded(
    name: str, x: Sequence[object], y: Sequence[object], ends: Sequence[Sequence[object]], colour: str, **style: object
) -> list[Figure]:
    """A line in a shaded range, whose `ends` are the lowest and the highest values."""
    name, (low, high) = escape(name, quote=False), ends
    band = {"fill": "toself", "fillcolor": colour, "opacity": 0.16, "showlegend": False, "hoverinfo": "skip"}
    return [line(name, [*x, *x[::-1]], [*low, *high[::-1]], colour, width=0) | band, line(name, x, y, colour, **style)]


def figure(traces: list[Figure], upward: str, across: Figure | None = None, **layout: object) -> Figure:
    # Fixed axes let a finger scroll the page and not the chart.
    axis = {"fixedrange": True, "automargin": True, "gridcolor": "#e9ebe7", "zeroline": False}
    return {
        "data": traces,
        "layout": {
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
            "margin": {"l": 50, "r": 10, "t": 10, "b": 36},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "hovermode": "x unified",
            "hoverlabel": {"bgcolor": "white", "namelength": -1},
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
            "xaxis": {**axis, "showgrid": False, **(across or {"type": "date"})},
            "yaxis": {**axis, "title": {"text": upward}, "rangemode": "tozero"},
            **layout,
        },
    }
