"""fallow top"""

import os
import sys
import time
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from typing import Annotated, Any

from typer import Argument, Option

from fallow.cli.common.options import ClusterName, FormatOption, OutputFormat, Store, listed, with_store
from fallow.cli.common.portal import ask_portal, from_portal
from fallow.config import load_settings
from fallow.model.errors import FallowError
from fallow.system.text import printable

_PORTAL_EVERY_S = 10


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

    asked = {"job_id": job, "user": listed(user), "cluster": cluster_name, "form": form}
    if not local and (answer := from_portal("top", with_store(None, store), **asked)):
        views = _from_portal(answer.output, asked)
    else:
        views = _from_here(form, job, store=store, users=listed(user), cluster_name=cluster_name, local=local)
    with closing(views):
        first = next(views)
        if once or form is not OutputFormat.TABLE or not sys.stdout.isatty():
            print(first, end="")
            return
        with suppress(KeyboardInterrupt), Live(Text(first, no_wrap=True), auto_refresh=False) as live:
            for text in views:
                live.update(Text(text, no_wrap=True), refresh=True)


def _from_here(form: OutputFormat, job: str | None, **options: Any) -> Generator[str, None, None]:
    from fallow.api.top import follow_gpus
    from fallow.monitor.attribution.processes import user_name
    from fallow.report.top import top_view

    with closing(follow_gpus(job, **options)) as snapshots:
        for found in snapshots:
            yield top_view(found, form.value, user_name(os.getuid()), is_chosen=bool(job or options["users"]))


def _from_portal(first: str, asked: Mapping[str, object]) -> Generator[str, None, None]:
    yield first
    while True:
        time.sleep(_PORTAL_EVERY_S)
        try:
            yield ask_portal(load_settings().portal, "top", **asked).output
        except FallowError as error:
            yield f"The portal gave no answer, and will be asked again: {printable(str(error))}"
