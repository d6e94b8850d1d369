"""fallow collect"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fallow.cli.common.options import Anonymize, FormatOption, OutputFormat, Since, Timezone, Until, chosen_jobs
from fallow.cli.common.printing import print_result
from fallow.model.units import counted


def collect(
    out: Annotated[Path, Option(metavar="FILE", help="The zip file to write.")],
    since: Since = None,
    until: Until = None,
    timezone: Timezone = None,
    anonymize: Anonymize = False,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Save this cluster's last 30 days and its configuration as one SOURCE, to study anywhere."""
    from fallow.api.collect import collect_history

    period = chosen_jobs(since, until, timezone=timezone)
    result = collect_history(out, since=period.since, until=period.until, anonymize=anonymize)
    nodes = f" and {counted(result.nodes, 'node')}" if result.nodes else ""
    text = f"Saved {counted(result.jobs, 'job')} of {counted(result.users, 'user')}{nodes}. Next: fallow report {out}\n"
    print_result(result, form, text)
