"""fallow watch"""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from fallow.cli.common.printing import print_notices
from fallow.cli.common.wrapping import Quiet, Summary, only_warning
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.system.files import check_writable, write_text

if TYPE_CHECKING:
    from fallow.api.watch import Watch


def watch(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="The command to run.", show_default=False)],
    *,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with timelines.")] = None,
    summary: Summary = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Keep every sample, for `fallow job` and `fallow import`.")
    ] = None,
    quiet: Quiet = False,
    alone: Annotated[bool, Option("--alone", help="Under srun, summarise this task by itself.")] = False,
    pause_dcgm: Annotated[
        bool, Option("--pause-dcgm", help="Pause DCGM's counters on this node while a profiler runs.")
    ] = False,
    sampler: SamplerOptions,
) -> None:
    """Run a command, sample its GPUs, and say how well it used them. It keeps its streams, signals and exit status."""
    from fallow.api.watch import Watch, WatchOptions
    from fallow.monitor.watch.command import exit_like, starting_environment

    # What goes wrong with the sampler is told in the summary, and never in the middle of the command's output.
    logging.getLogger("fallow.monitor").disabled = True
    outputs = [path for path in (out, summary) if path]
    for path in outputs:
        check_writable(path, command[:1])
    sampler = msgspec.structs.replace(sampler, probes=msgspec.structs.replace(sampler.probes, pause_dcgm=pause_dcgm))
    watching = Watch(WatchOptions(record, alone, sampler), starting_environment(), outputs)
    status = watching.run(command, pass_signals=True)
    with only_warning():
        _report(watching, out, summary, quiet)
    sys.exit(exit_like(status))


def _report(watching: "Watch", out: Path | None, summary: Path | None, quiet: bool) -> None:
    watched = watching.summarise()
    if not watched:
        if watching.meeting and watching.task and not watching.task.rank and not quiet:
            print(
                f"fallow watch: the last task to end sums up all that are in {watching.meeting.folder}", file=sys.stderr
            )
        return
    from fallow.report.job.profile import profile_record
    from fallow.report.job.watched import watched_page, watched_summary
    from fallow.report.render.output import record_json

    try:
        if summary and watching.speaks_for_all:
            write_text(summary, record_json(profile_record(watched)))
        if out and watching.speaks_for_all:
            write_text(out, watched_page(watched))
    finally:
        if not quiet:
            sys.stderr.write(watched_summary(watched))
        print_notices(*watched.notices, quiet=quiet)
