"""Short views for the terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import polars as pl

from fallow.model.jobs.history import Trait
from fallow.model.options import Filter
from fallow.model.units import counted
from fallow.monitor.checkup import Check
from fallow.report.render.figures import BANNERS, Answer, duration
from fallow.report.render.output import frame_table
from fallow.system.text import printable

_PERCENTAGES = {
    "cpu%": "cpu_efficiency_pct",
    "mem%": "host_memory_peak_pct",
    "busy%": "gpu_busy_pct",
    "sm%": "sm_active_pct",
    "gpu mem%": "gpu_memory_peak_pct",
}
_STATUSES = {
    "sent": "Sent",
    "refused": "Not sent, and will be tried again",
    "unconfirmed": "May have been sent, and will not be sent again",
    "no_address": "No address",
    "not_cancelled": "Not cancelled",
}


def scope_words(where: Filter, cluster_name: str | None) -> str:
    """The cluster and the chosen names, as clauses that follow a count of jobs."""
    only = (f", only {kind.replace('qos', 'QOS')} {', '.join(names)}" for kind, names in where.names.items())
    return (f", cluster {cluster_name}" if cluster_name else "") + "".join(only)


def banner_lines(traits: Iterable[Trait]) -> list[str]:
    return [wrapped(BANNERS[trait]) + "\n" for trait in sorted(traits)]


def answer_lines(answer: Answer) -> str:
    heading = f"{answer.question}  {answer.figure}" + (f"  [{answer.basis}]" if answer.basis else "")
    text = printable(" ".join(filter(None, [answer.text, answer.more, answer.caveat])))
    return f"{heading}\n{wrapped(text, '  ')}\n"


def job_lines(jobs: pl.DataFrame) -> Iterable[str]:
    """The columns that fit a terminal; JSON and CSV have them all."""
    durations = {"wait": "wait_s", "run": "run_s", "limit": "time_limit_s"}
    shown = jobs.select(
        *["cluster"] * (jobs["cluster"].drop_nulls().n_unique() > 1),
        *("job_id", "user", "partition", "state"),
        pl.col("submit").dt.strftime("%Y-%m-%d %H:%M").alias("submit (UTC)"),
        *(
            pl.Series(name, [None if s is None else duration(s) for s in jobs[column]], pl.String)
            for name, column in durations.items()
        ),
        *("nodes", "cpus", "gpus"),
        *(pl.col(column).round().cast(pl.Int64).alias(name) for name, column in _PERCENTAGES.items()),
        pl.col("wasted_gpu_hours").alias("wasted GPU-h"),
        "name",
    )
    if jobs["wasted_gpu_hours"].count():
        shown = shown.drop("partition", "wait", "nodes", "cpus")
    known = [column.name for column in shown if column.null_count() < len(column) or shown.is_empty()]
    return frame_table(shown.select(known), right=tuple(durations))


def mail_lines(result: Mapping[str, Any]) -> str:
    """The result of `fallow notify` for the terminal. A dry run shows each mail in full."""
    lines = []
    for mail in result["mails"]:
        whom, problem = printable(mail["address"] or mail["user"]), f" ({mail['problem']})" if mail["problem"] else ""
        if result["dry_run"]:
            lines += [f"To: {whom}{problem}", f"Subject: {mail['subject']}", "", mail["body"], "-" * 78]
        else:
            lines.append(printable(f"{_STATUSES[mail['status']]}: {mail['kind']} for {whom}{problem}"))
    if cancelled := ", ".join(result["cancelled_job_ids"]):
        lines.append(f"{'Would cancel' if result['dry_run'] else 'Cancelled'}: {cancelled}")
    if result["dry_run"]:
        count = sum(mail["status"] == "planned" for mail in result["mails"])
        lines.append(f"This was a dry run. With --send, {counted(count, 'mail')} would go out.")
    return "".join(f"{line}\n" for line in lines)


def check_lines(checks: Sequence[Check]) -> str:
    width = max(len(check.name) for check in checks)
    lines = []
    for area, found in groupby(checks, key=lambda check: check.area):
        lines += ["", {"gpus": "GPUs", "mpi": "MPI"}.get(area, area.capitalize())]
        for check in found:
            start = f"  {check.status:<8} {check.name:<{width}}  "
            mark = "[experimental] " if check.experimental and area == "probes" else ""
            lines.append(wrapped(printable(mark + check.detail), start, " " * len(start)))
    return "\n".join(lines[1:]) + "\n"


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Rows of cells by heading, indented. All columns but the first are right-aligned."""
    return "".join(f"  {line}" for line in frame_table(pl.DataFrame(rows), right=tuple(rows[0])[1:]))


def labelled(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    return "".join(f"{label:<{width}}  {value}\n" for label, value in rows)


def wrapped(text: str, indent: str = "", hanging: str | None = None) -> str:
    width = min(100, shutil.get_terminal_size().columns)
    return textwrap.fill(
        text, width, initial_indent=indent, subsequent_indent=hanging or indent, break_on_hyphens=False
    )
