"""fallow usage"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, InputArguments, OutputFormat
from fallow.cli.common.printing import print_frame, print_notices
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import UsageKey
from fallow.model.units import counted
from fallow.system.files import check_writable


def usage(
    *,
    by: Annotated[UsageKey, Option(case_sensitive=False, help="What to group by.")] = "user",
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write a one-page statement for each account.")] = None,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
) -> None:
    """List hours, waits, waste, energy and billing by group or by month, with the change from the period before."""
    from fallow.api.usage import summarise_usage, write_statements
    from fallow.report.usage.table import usage_lines

    if out and out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the statements.")
    if out:
        check_writable(out / "statement.html" if out.is_dir() else out)
    result = summarise_usage(**inputs, by=by)
    print_notices(*result.notices)
    if out:
        print_notices(Notice("note", f"Wrote {counted(len(write_statements(result, out)), 'statement')} to {out}."))
    print_frame(result.rows, form, lambda _: usage_lines(result))
