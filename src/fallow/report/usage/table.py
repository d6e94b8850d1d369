"""`fallow usage` in the terminal."""

from collections.abc import Callable, Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

import polars as pl

from fallow.analysis.usage.result import Usage
from fallow.analysis.usage.totals import change_column
from fallow.model.jobs.coverage import Span
from fallow.model.units import DAY, counted
from fallow.report.render.figures import change, duration, number, percent
from fallow.report.render.output import frame_table
from fallow.report.render.terminal import banner_lines, scope_words
from fallow.system.text import printable

_Show = Callable[[float | None], str]
_COLUMNS: dict[str, tuple[str, _Show]] = {
    "jobs": ("jobs", number),
    "gpu_hours": ("GPU-h", number),
    "cpu_hours": ("CPU-h", number),
    "wasted_gpu_hours": ("wasted GPU-h", number),
    "wasted_pct": ("wasted", percent),
    "lost_gpu_hours": ("lost GPU-h", number),
    "mean_wait_s": ("mean wait", duration),
    "energy_kwh": ("kWh", number),
    "billing_su": ("billed SU", number),
}
_UNUSED: dict[str, tuple[str, _Show]] = {
    "idle_core_hours": ("idle core-h", number),
    "idle_pct": ("idle", percent),
    "idle_node_core_hours": ("on idle nodes", number),
    "unused_memory_core_hours": ("memory, as core-h", number),
    "extra_gpu_hours": ("GPU-h not asked for", number),
}


def usage_lines(usage: Usage) -> Iterator[str]:
    """The columns that say something here, each with its change in brackets. JSON and CSV have them all."""
    rows = usage.rows
    yield from (f"{line}\n" for line in banner_lines(usage.traits))
    period = f", {dates(usage.totals.span, usage.periods.zone)}" if usage.totals.span else ""
    yield (
        printable(f"{counted(int(rows['jobs'].sum()), 'job')}{scope_words(usage.filter, usage.cluster_name)}{period}")
        + "\n"
    )
    if rows.is_empty():
        return
    has_gpus, has_waste = bool(rows["gpu_hours"].sum()), bool(rows["wasted_gpu_hours"].count())
    hidden = {"cpu_hours"} if has_gpus else {"gpu_hours", "lost_gpu_hours"}
    hidden |= {"lost_gpu_hours"} if has_waste else set()
    table = {usage.by.replace("gpu_type", "GPU type").replace("qos", "QOS"): list(rows["name"].fill_null("(none)"))}
    for name, (heading, show) in _COLUMNS.items():
        if name not in hidden and rows[name].count():
            changes = rows.get_column(change_column(name), default=rows[name].clear(rows.height))
            table[heading] = _cells([show(value) for value in rows[name]], changes)
    if rows.select(pl.any_horizontal(pl.selectors.ends_with("_change_pct").is_not_null()).any()).item():
        before = "the month before" if usage.by == "month" else dates(usage.periods.previous, usage.periods.zone)
        yield f"In brackets: the change from {before}\n"
    yield "\n"
    yield from frame_table(pl.DataFrame(table), right=tuple(table)[1:])
    yield from _unused_lines(rows, *next(iter(table.items())))


def _unused_lines(rows: pl.DataFrame, key: str, names: list[str]) -> Iterator[str]:
    rows = rows.with_columns(idle_pct=100 * pl.col("idle_core_hours") / pl.col("measured_core_hours"))
    shown = {
        heading: list(map(show, rows[name].fill_nan(None)))
        for name, (heading, show) in _UNUSED.items()
        if rows[name].fill_nan(None).sum()
    }
    if shown:
        yield "\nHeld but not used, or not asked for, by Slurm's accounting. Cores and memory: completed jobs only.\n\n"
        yield from frame_table(pl.DataFrame({key: names, **shown}), right=tuple(shown))


def dates(span: Span | None, zone: ZoneInfo) -> str:
    """A span of under a week has times too."""
    assert span
    form = "%Y-%m-%d %H:%M" if span[1] - span[0] < 7 * DAY else "%Y-%m-%d"
    since, until = (datetime.fromtimestamp(edge, zone).strftime(form) for edge in span)
    return f"{since} to {until} ({zone.key})"


def _cells(values: list[str], changes: pl.Series) -> list[str]:
    if not changes.count():
        return values
    shown = ["" if pct is None else f"({change(pct)})" for pct in changes]
    return [f"{value} {text:>{max(map(len, shown))}}" for value, text in zip(values, shown, strict=True)]
