"""fallow top"""

import os
import sys
from contextlib import closing, suppress
from typing import Annotated

from typer import Argument, Option

from fallow.cli.common.options import ClusterName, FormatOption, OutputFormat, Store, listed
from fallow.cli.common.printing import print_record


def top(
    job: Annotated[str | None, Argument(metavar="JOB", help="Show this job and its GPUs.", show_default=False)] = None,
    store: Store = None,
    user: Annotated[list[str] | None, Option(metavar="NAME", help="Show these users' jobs and GPUs.")] = None,
    cluster_name: ClusterName = None,
    local: Annotated[bool, Option("--local", help="Show this machine's GPUs, whatever else is there.")] = False,
    once: Annotated[bool, Option("--once", help="Print once, as when the output is no terminal.")] = False,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Show the GPUs and the jobs now: which work, which are held but idle, and which are free."""
    from rich.live import Live
    from rich.text import Text

    from fallow.api.top import follow_gpus
    from fallow.monitor.attribution.processes import user_name
    from fallow.report.top import gpu_frame, top_lines

    me, is_chosen = user_name(os.getuid()), bool(job or user)
    with closing(
        follow_gpus(job, store=store, users=listed(user), cluster_name=cluster_name, local=local)
    ) as snapshots:
        first = next(snapshots)
        text = top_lines(first, me, is_chosen=is_chosen)
        if once or form is not OutputFormat.TABLE or not sys.stdout.isatty():
            print_record(first, form, text, gpu_frame(first))
            return
        with suppress(KeyboardInterrupt), Live(Text(text, no_wrap=True), auto_refresh=False) as live:
            for found in snapshots:
                live.update(Text(top_lines(found, me, is_chosen=is_chosen), no_wrap=True), refresh=True)
