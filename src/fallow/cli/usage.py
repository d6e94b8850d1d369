"""fallow usage"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, InputArguments, OutputFormat
from fallow.cli.common.portal import filter_values, from_portal, print_answer
from fallow.cli.common.printing import print_frame, print_notices
from fallow.config import load_settings
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, UsageKey
from fallow.model.units import counted, time_zone
from fallow.system.files import check_writable


def usage(
    *,
    by: Annotated[UsageKey, Option(case_sensitive=False, help="What to group by.")] = "user",
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write a one-page statement for each account.")] = None,
    form: FormatOption = OutputFormat.TABLE,
    inputs: InputArguments,
) -> None:
    """List hours, waits, waste, energy and billing by group or by month, with the change from the period before."""
    if out and out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the statements.")
    if out:
        check_writable(out / "statement.html" if out.is_dir() else out)
    has_period = inputs["where"].since or inputs["where"].until
    zone = time_zone(inputs["reading"].timezone or load_settings().timezone) if has_period else None
    asked = filter_values(inputs["where"], zone) | {"by": by, "form": form, "statements": bool(out)}
    is_of_store = inputs["cluster"] == ClusterOptions() and not inputs["slurm"].files
    from fallow.api.usage import summarise_usage, write_statement_pages, write_statements
    from fallow.report.usage.table import usage_lines

    if is_of_store and (answer := from_portal("usage", inputs["sources"], **asked)):
        if out:
            _say_written(write_statement_pages(answer.pages, out), out)
        print_answer(answer)
        return
    result = summarise_usage(**inputs, by=by)
    print_notices(*result.notices)
    if out:
        _say_written(write_statements(result, out), out)
    print_frame(result.rows, form, lambda _: usage_lines(result))


def _say_written(paths: list[Path], out: Path) -> None:
    print_notices(Notice("note", f"Wrote {counted(len(paths), 'statement')} to {out}."))
