"""Short views for the terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby

import polars as pl

from fallow.model.units import counted
from fallow.monitor.checkup import Check
from fallow.recommend.study import Study
from fallow.report import wording
from fallow.report.figures import Answer, duration
from fallow.report.output import frame_table, printable


def study_summary(study: Study) -> str:
    lines = [wrapped(wording.BANNERS[trait]) + "\n" for trait in sorted(study.traits)]
    period = f", {study.period[0]:%Y-%m-%d} to {study.period[1]:%Y-%m-%d} (UTC)" if study.period else ""
    users = f" of {counted(study.users, 'user')}" if study.users else ""
    lines.append(f"{counted(study.jobs, 'job')}{users}{period}\n")
    return "\n".join([*lines, *map(answer_lines, wording.answers(study))]) + "\n"


def answer_lines(answer: Answer) -> str:
    heading = f"{answer.question}  {answer.figure}" + (f"  [{answer.basis}]" if answer.basis else "")
    text = f"{answer.text} {answer.caveat or ''}"
    return f"{heading}\n{wrapped(text, '  ')}\n"


def job_lines(jobs: pl.DataFrame) -> Iterable[str]:
    """The columns that fit a terminal; JSON and CSV have them all."""
    durations = {"wait": "wait_s", "run": "run_s", "limit": "time_limit_s"}
    shown = jobs.select(
        *("job_id", "user", "partition", "state"),
        pl.col("submit").dt.strftime("%Y-%m-%d %H:%M").alias("submit (UTC)"),
        *(
            pl.Series(name, [None if s is None else duration(s) for s in jobs[column]], pl.String)
            for name, column in durations.items()
        ),
        *("nodes", "cpus", "gpus"),
        pl.col("cpu_efficiency_pct").round().cast(pl.Int64).alias("cpu%"),
        "name",
    )
    known = [column.name for column in shown if column.null_count() < len(column) or shown.is_empty()]
    return frame_table(shown.select(known), right=tuple(durations))


def check_lines(checks: Sequence[Check]) -> str:
    width = max(len(check.name) for check in checks)
    lines = []
    for area, found in groupby(checks, key=lambda check: check.area):
        lines += ["", "GPUs" if area == "gpus" else area.capitalize()]
        for check in found:
            start = f"  {check.status:<8} {check.name:<{width}}  "
            mark = "[experimental] " if check.experimental and area == "probes" else ""
            lines.append(wrapped(printable(mark + check.detail), start, " " * len(start)))
    return "\n".join(lines[1:]) + "\n"


def labelled(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    return "".join(f"{label:<{width}}  {value}\n" for label, value in rows)


def wrapped(text: str, indent: str = "", hanging: str | None = None) -> str:
    return textwrap.fill(
        text,
        min(100, shutil.get_terminal_size().columns),
        initial_indent=indent,
        subsequent_indent=hanging or indent,
        break_on_hyphens=False,
    )
