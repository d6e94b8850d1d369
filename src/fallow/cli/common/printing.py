"""Results to standard output; warnings and errors to standard error."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import polars as pl
import typer

from fallow.cli.common.options import Format
from fallow.cli.common.progress import clear_progress
from fallow.model.notices import Notice
from fallow.report.render.output import flattened, frame_csv, frame_json, frame_table, printable, record_json


def print_error(message: str) -> None:
    _tell("error", typer.colors.RED, "\n".join(map(printable, message.split("\n"))))


def print_notices(notices: Iterable[Notice]) -> None:
    for notice in notices:
        _tell(notice.level, typer.colors.YELLOW if notice.level == "warning" else None, printable(str(notice)))


def print_frame(
    frame: pl.DataFrame, form: Format, table: Callable[[pl.DataFrame], Iterable[str]] = frame_table
) -> None:
    clear_progress()
    sys.stdout.writelines(
        table(frame) if form is Format.TABLE else [(frame_json if form is Format.JSON else frame_csv)(frame)]
    )


def print_record(record: dict[str, Any], form: Format, text: str, rows: pl.DataFrame | None = None) -> None:
    """Print a result. `text` is the view for people. CSV shows `rows` if given, else the record."""
    clear_progress()
    if form is Format.CSV:
        text = frame_csv(flattened([record]) if rows is None else rows)
    sys.stdout.write(record_json(record) if form is Format.JSON else text)


def _tell(level: str, colour: str | None, message: str) -> None:
    clear_progress()
    typer.echo(f"{typer.style(f'{level}:', fg=colour, bold=bool(colour))} {message}", err=True)
