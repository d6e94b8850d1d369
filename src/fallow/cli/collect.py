"""fallow collect"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import Format, FormatOption, Since, Timezone, Until, chosen_jobs
from fallow.model.units import counted


def collect(
    out: Annotated[Path, Option(metavar="FILE", help="The zip file to write.")],
    since: Since = None,
    until: Until = None,
    timezone: Timezone = None,
    anonymize: Annotated[
        bool, Option("--anonymize", help="Replace or leave out every name of the site's own.")
    ] = False,
    form: FormatOption = Format.TABLE,
) -> None:
    """Save this cluster's last 30 days and its configuration as one SOURCE, to study anywhere."""
    from fallow.api.collect import collect_history
    from fallow.cli.common.printing import print_notices, print_record
    from fallow.report.render.output import as_record

    period = chosen_jobs(since, until, timezone=timezone)
    result = collect_history(out, since=period.since, until=period.until, anonymize=anonymize)
    print_notices(result.notices)
    nodes = f" and {counted(result.nodes, 'node')}" if result.nodes else ""
    text = f"Saved {counted(result.jobs, 'job')} of {counted(result.users, 'user')}{nodes}. Next: fallow report {out}\n"
    print_record(as_record(result), form, text)
