"""The advice on a purchase as a page, for the terminal, and as rows."""

import polars as pl

from fallow.capacity.result import Capacity, TypeAdvice
from fallow.model.units import HOUR, MINUTE
from fallow.report.capacity import wording
from fallow.report.render.charts import BLUE, GREY, INK, Figure, banded, figure, line
from fallow.report.render.figures import BANNERS, change, duration, number
from fallow.report.render.page import render
from fallow.report.render.terminal import answer_lines, banner_lines, text_table, wrapped
from fallow.system.text import printable

_FIELDS = ("gpu_type", "gpus", "used_pct", "mean_wait_s", "add_gpus", "waits_for", "obstacle")


def capacity_page(result: Capacity) -> str:
    charted = [row for row in result.by_gpu_type if row.curve is not None and row.curve.height > 1]
    figures = {f"curve-{nth}": _chart(row, result) for nth, row in enumerate(charted, 1)}
    curves = [(row, _curve_rows(row)) for row in charted]
    return render("capacity.html", result=result, wording=wording, banners=BANNERS, curves=curves, figures=figures)


def capacity_summary(result: Capacity) -> str:
    def section(heading: str, rows: list[dict[str, str]], notes: list[str]) -> str:
        return f"{heading}\n{text_table(rows)}" + "".join(wrapped(printable(text), "  ") + "\n" for text in notes)

    answer = "\n".join(map(printable, answer_lines(wording.answer(result)).split("\n")))
    parts = [*banner_lines(result.traits), wrapped(wording.goal(result)) + "\n", answer]
    heading = f"From {result.since:%Y-%m-%d} to {result.until:%Y-%m-%d} (UTC)"
    parts.append(section(heading, wording.type_rows(result), [*wording.type_notes(result)]))
    if result.free_options:
        basis = wording.basis_of(result.free_options)
        parts.append(
            section(f"What costs nothing  [{basis}]", wording.free_rows(result), [*wording.free_notes(result)])
        )
    if result.options:
        parts.append(
            section(
                f"What to buy  [{wording.basis_of(result.options)}]",
                wording.option_rows(result),
                [*wording.option_notes(result)],
            )
        )
    return "\n".join(parts)


def type_frame(result: Capacity) -> pl.DataFrame:
    return pl.DataFrame([{name: getattr(row, name) for name in _FIELDS} for row in result.by_gpu_type])


def _demand(load_pct: float, *, is_planned: bool) -> str:
    return f"Demand {change(load_pct)}" if load_pct else "As planned" if is_planned else "Today"


def _chart(row: TypeAdvice, result: Capacity) -> Figure:
    assert row.curve is not None
    unit_s, unit = (HOUR, "hours") if result.target_wait_s >= HOUR else (MINUTE, "minutes")
    curve, traces = row.curve.with_columns((pl.selectors.ends_with("wait_s") / unit_s).round(3)), []
    for (is_planned, load_pct), points in curve.group_by("is_planned", "load_pct", maintain_order=True):
        x, y, *ends = (points[name].to_list() for name in ("gpus", "mean_wait_s", "low_wait_s", "high_wait_s"))
        band, middle = banded(_demand(load_pct, is_planned=is_planned), x, y, ends, INK if is_planned else BLUE)
        traces += [band, middle | {"mode": "lines+markers"}]
    sizes, target = sorted(set(curve["gpus"])), result.target_wait_s / unit_s
    traces.append(
        line("Target", [sizes[0], sizes[-1]], [target] * 2, GREY, dash="dash")
        | {"hoverinfo": "skip", "showlegend": False}
    )
    chart = figure(
        traces, f"Mean wait, {unit}", {"type": "linear", "title": {"text": "GPUs"}, "tickvals": sizes}, showlegend=True
    )
    # A queue that never drains would flatten the part of the curve that decides.
    highest = max(min(max(curve["high_wait_s"]), 10 * target), (row.mean_wait_s or 0) / unit_s)
    chart["layout"]["yaxis"]["range"] = [-0.03 * max(highest, target), 1.1 * max(highest, target)]
    return chart


def _curve_rows(row: TypeAdvice) -> list[dict[str, str]]:
    assert row.curve is not None
    return [
        {
            "Case": _demand(point["load_pct"], is_planned=point["is_planned"]),
            "GPUs": number(point["gpus"]),
            "Mean wait": duration(point["mean_wait_s"]),
            "Range": f"{duration(point['low_wait_s'])} to {duration(point['high_wait_s'])}",
        }
        for point in row.curve.to_dicts()
    ]
