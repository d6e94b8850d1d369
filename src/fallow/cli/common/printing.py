"""Results to standard output; warnings and errors to standard error. Polars loads only to print a result."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import typer

from fallow.cli.common.options import OutputFormat
from fallow.cli.common.progress import clear_progress
from fallow.model.notices import Notice
from fallow.system.text import printable

if TYPE_CHECKING:
    from polars import DataFrame


def print_error(message: str) -> None:
    _tell("error", typer.colors.RED, "\n".join(map(printable, message.split("\n"))))


def print_notices(*notices: Notice, quiet: bool = False) -> None:
    for notice in notices:
        if notice.level == "warning" or not quiet:
            _tell(notice.level, typer.colors.YELLOW if notice.level == "warning" else None, printable(str(notice)))


def print_frame(
    frame: "DataFrame", form: OutputFormat, table: Callable[["DataFrame"], Iterable[str]] | None = None
) -> None:
    from fallow.report.render.output import frame_csv, frame_json, frame_table

    clear_progress()
    whole = frame_json if form is OutputFormat.JSON else frame_csv
    sys.stdout.writelines((table or frame_table)(frame) if form is OutputFormat.TABLE else [whole(frame)])


def print_result(
    result: Any, form: OutputFormat, text: str, rows: "DataFrame | str | None" = None, *, quiet: bool = False
) -> None:
    print_notices(*result.notices, quiet=quiet)
    print_record(result, form, text, rows)


def print_record(result: Any, form: OutputFormat, text: str, rows: "DataFrame | str | None" = None) -> None:
    """Prints a result or its record. `text` is for people. CSV shows `rows`, or the field of that name, if given."""
    from fallow.report.render.output import as_record, flattened, frame_csv, record_json

    clear_progress()
    record = result if isinstance(result, dict) else as_record(result)
    if form is OutputFormat.CSV:
        table = flattened([record]) if rows is None else flattened(record[rows]) if isinstance(rows, str) else rows
        text = frame_csv(table)
    sys.stdout.write(record_json(record) if form is OutputFormat.JSON else text)


def _tell(level: str, colour: str | None, message: str) -> None:
    clear_progress()
    typer.echo(f"{typer.style(f'{level}:', fg=colour, bold=bool(colour))} {message}", err=True)
