"""fallow jobs"""

from typing import Annotated

from typer import Option

from fallow.cli.common.options import FormatOption, OutputFormat, Sources, Store, listed, with_store
from fallow.cli.common.portal import filter_values, from_portal, print_answer
from fallow.cli.common.printing import print_frame, print_notices
from fallow.model.options import Filter, ReadOptions


def jobs(
    sources: Sources = None,
    *,
    store: Store = None,
    state: Annotated[list[str] | None, Option(metavar="NAME", help="Only these states, as in FAILED,TIMEOUT.")] = None,
    sort: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Sort by these columns; -wait_s is descending. Default: most wasted first."),
    ] = None,
    limit: Annotated[int | None, Option(min=0, metavar="N", help="Print only the first N.")] = None,
    form: FormatOption = OutputFormat.TABLE,
    where: Filter,
    reading: ReadOptions,
) -> None:
    """List jobs, one row for each run. JSON and CSV have every column."""
    sources, states = with_store(sources, store), listed(state)
    asked = {"state": states, "sort": ",".join(listed(sort)), "limit": limit, "form": form}
    if answer := from_portal("jobs", sources, **filter_values(where), **asked):
        print_answer(answer)
        return
    from fallow.api.jobs import read_jobs
    from fallow.report.render.terminal import job_lines

    table = read_jobs(sources, where=where, reading=reading, states=states, sort=listed(sort), on_notice=print_notices)
    print_frame(table if limit is None else table.head(limit), form, job_lines)
