"""The report's charts of the record."""

from itertools import accumulate

import polars as pl

from fallow.analysis.cluster.distributions import BINS, Distribution
from fallow.analysis.cluster.time_limits import Limits
from fallow.analysis.cluster.use import Use
from fallow.model.cluster import RESOURCE_NOUNS
from fallow.replay.calibration.fit import Fit
from fallow.report.cluster.study import Study
from fallow.report.render.charts import AMBER, BLUE, GREEN, GREY, INK, PALE, RED, SILVER, SLATE, Figure, figure, line


def figures(study: Study) -> dict[str, Figure]:
    """The report's charts, keyed by the id of the HTML element that shows each."""
    found = {}
    if study.use:
        found["use-chart"] = _use(study.use)
    if study.other_use:
        found["other-use-chart"] = _use(study.other_use)
    if study.use and study.waits:
        found["queue-chart"] = _queue(study.use)
    spreads = study.efficiency.distributions if study.efficiency else ()
    found |= {f"{spread.of}-chart": _spread(spread) for spread in spreads}
    if study.limits and "limit_used_pct-chart" not in found:
        found["limits-chart"] = _limits(study.limits)
    if (replayed := study.comparison or study.delivery) and replayed.fit:
        found["fit-chart"] = _fit(replayed.fit)
    return found


def _use(use: Use) -> Figure:
    noun = RESOURCE_NOUNS[use.resource]
    layers = [("used", "Held by the chosen jobs" if use.unselected_hours else "Held by jobs", GREEN)]
    layers += [("unselected", "Other jobs", PALE)] if use.unselected_hours else []
    layers += [("idle_wanted", "Idle while jobs waited", AMBER)] if use.idle_wanted_hours else []
    layers += [("reserved", "Reserved", SILVER)] if use.reserved_hours else []
    layers += [("maintenance", "Maintenance", SLATE)] if use.maintenance_hours else []
    layers += [("down", "Down", GREY)] if use.down_hours else []
    traces = [_area(use.timeline, column, name, colour) for column, name, colour in layers]
    if use.capacity:
        sizes = use.timeline["capacity"].round(2)
        name = f"All {noun}s" if sizes.filter(sizes > 0).n_unique() > 1 else f"All {use.capacity:,.0f} {noun}s"
        level = line(name, _times(use.timeline), sizes.to_list(), INK, width=1.2, dash="dash", shape="hv")
        traces.append(level | {"hoverinfo": "skip"})
    return figure(traces, f"{noun[0].upper()}{noun[1:]}s")


def _queue(use: Use) -> Figure:
    return figure([_area(use.timeline, "waiting_jobs", "Jobs waiting", BLUE)], "Jobs waiting", showlegend=False)


def _limits(limits: Limits) -> Figure:
    labels = [f"{tenth * 10}–{tenth * 10 + 10}%" for tenth in range(10)]
    shares = [round(share, 2) for share in limits.by_tenth_of_limit_pct]
    groups = (
        ("Used under half", labels[:5], shares[:5], SILVER),
        ("Used half or more", labels[5:], shares[5:], SLATE),
        ("Timed out", ["Timed out"], [round(limits.timed_out_pct, 2)], RED),
    )
    traces = [
        {"type": "bar", "name": name, "x": x, "y": y, "marker": {"color": colour}, "hovertemplate": "%{y:.1f}% of jobs"}
        for name, x, y, colour in groups
    ]
    across = {"type": "category", "title": {"text": "Run time as a share of the time limit"}}
    return figure(traces, "% of jobs", across, barmode="stack")


def _spread(spread: Distribution) -> Figure:
    """A distribution as a cumulative chart, so that the share below any value can be read off it."""
    edges = [100 * nth / BINS for nth in range(BINS + 1)]
    traces = []
    for name, shares, colour in (("Jobs", spread.by_jobs_pct, INK), ("GPU-hours", spread.by_hours_pct, GREEN)):
        below = [round(share, 2) for share in accumulate(shares, initial=0)]
        traces.append(line(name, edges, below, colour, width=2.2) | {"hovertemplate": "%{y:.0f}%"})
    if spread.study_jobs_pct:
        marker = {"color": GREY, "size": 11, "symbol": "diamond"}
        place = {"x": [spread.below_pct], "y": [spread.study_jobs_pct], "hovertemplate": "%{y}% of jobs"}
        traces.append({"name": "The study", "mode": "markers", "marker": marker, **place})
    chart = figure(traces, "Share under", {"type": "linear", "range": [0, 100], "ticksuffix": "%", "dtick": 20})
    chart["layout"]["yaxis"] |= {"range": [0, 102], "ticksuffix": "%", "dtick": 25}
    chart["layout"]["legend"] |= {"itemwidth": 30, "font": {"size": 11}, "x": -0.2}
    return chart


def _fit(fit: Fit) -> Figure:
    recorded, replayed = (fit.timeline[f"{name}_waiting_jobs"].round(2).to_list() for name in ("recorded", "replayed"))
    traces = [
        line("Recorded", _times(fit.timeline), recorded, BLUE, width=2.5),
        line("Baseline (simulated)", _times(fit.timeline), replayed, INK, width=1.2),
    ]
    return figure(traces, "Jobs waiting")


def _area(timeline: pl.DataFrame, column: str, name: str, colour: str) -> Figure:
    steps = {"stackgroup": "all", "mode": "none", "line": {"shape": "hv"}, "hovertemplate": "%{y:,.1f}"}
    return {"name": name, "x": _times(timeline), "y": timeline[column].round(2).to_list(), "fillcolor": colour, **steps}


def _times(timeline: pl.DataFrame) -> list[str]:
    return timeline["time"].dt.strftime("%Y-%m-%d %H:%M:%S").to_list()
