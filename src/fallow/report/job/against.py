"""One run against another, for the terminal and as a page."""

from collections.abc import Callable
from typing import Any

from fallow.analysis.job.against import JobComparison
from fallow.report.job.profile import gpu_time
from fallow.report.render.figures import BANNERS, UNKNOWN, change, core_time, duration, number, percent, size
from fallow.report.render.page import render
from fallow.report.render.terminal import banner_lines, text_table, wrapped
from fallow.system.text import printable

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "run_s": ("Run time", duration),
    "gpu_hours": ("Held", gpu_time),
    "wasted_gpu_hours": ("Wasted", gpu_time),
    "sm_active_pct": ("SM activity", percent),
    "busy_pct": ("Busy time", percent),
    "gpu_memory_peak_mib": ("Peak GPU memory", size),
    "energy_kwh": ("GPU energy", lambda kwh: f"{number(kwh)} kWh" if kwh >= 1 else f"{number(1000 * kwh)} Wh"),
    "core_hours": ("Held", core_time),
    "step_memory_mib": ("Memory of the largest step", size),
    "cpu_cores": ("CPU cores used", number),
    "host_memory_peak_mib": ("Peak host memory", size),
}
_SAME_WORK = "This assumes that both runs did the same work. Each is one run, so a small change may be chance."


def against_summary(found: JobComparison) -> str:
    lines = [*banner_lines(found.traits), _title(found), ""]
    lines += [text_table(rows)] if (rows := _rows(found)) else []
    lines += ["Findings", *(wrapped(text, "  ", "    ") for text in _findings(found)), "", wrapped(_SAME_WORK)]
    return "\n".join(lines) + "\n"


def against_page(found: JobComparison) -> str:
    return render(
        "against.html",
        title=_title(found),
        banners=[BANNERS[trait] for trait in sorted(found.traits)],
        notices=found.notices,
        rows=_rows(found),
        findings=_findings(found),
        caveat=_SAME_WORK,
    )


def _title(found: JobComparison) -> str:
    return printable(f"{found.name} (A) against {found.against} (B)")


def _rows(found: JobComparison) -> list[dict[str, str]]:
    def row(figure: dict[str, Any]) -> dict[str, str]:
        label, shown = _FIGURES[figure["figure"]]
        value, before = (UNKNOWN if figure[side] is None else shown(figure[side]) for side in ("value", "against"))
        points = figure["change_points"]
        moved = change(figure["change_pct"]) if points is None else change(points).replace("%", " points")
        return {"Figure": label, "A": value, "B": before, "A against B": moved}

    return [row(figure) for figure in found.figures.to_dicts()]


def _findings(found: JobComparison) -> list[str]:
    def sentence(row: dict[str, Any]) -> str:
        if row["status"] == "both":
            show, names = (
                (gpu_time, ("gpu_hours", "against"))
                if row["gpu_hours"] or row["against"]
                else (core_time, ("core_hours", "against_core_hours"))
            )
            own, other = (row[name] for name in names)
            return f"In both: {row['title']}." + f" Up to {show(own)} in A, and {show(other)} in B." * bool(
                own or other
            )
        has, lacks = "BA" if row["gpu_hours"] is None else "AB"
        if row["status"] == "unknown":
            return f"In {has}: {row['title']}. There is not enough data to say so of {lacks}."
        return f"Only in {has}: {row['title']}."

    return [sentence(row) for row in found.findings.to_dicts()] or ["None was found in either."]
