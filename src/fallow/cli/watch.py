"""fallow watch"""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from fallow.cli.common.options import seconds
from fallow.cli.common.printing import print_notices
from fallow.cli.common.wrapping import Quiet, Summary, only_warning
from fallow.model.errors import InputError
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.system.files import check_writable, write_text

if TYPE_CHECKING:
    from fallow.analysis.job.watched import Watched
    from fallow.api.watch import Watch


def watch(
    command: Annotated[
        list[str] | None, Argument(metavar="-- COMMAND", help="The command to run.", show_default=False)
    ] = None,
    *,
    pid: Annotated[int | None, Option("--pid", metavar="N", help="Attach to this running process instead.")] = None,
    length: Annotated[
        str | None,
        Option("--for", metavar="DURATION", help="With --pid, stop after this long. Default: at its end or Ctrl-C."),
    ] = None,
    follow: Annotated[
        Path | None, Option(metavar="FILE", help="Show a recording as it grows, instead of running a command.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with timelines.")] = None,
    summary: Summary = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Keep every sample, for `fallow job` and `fallow import`.")
    ] = None,
    quiet: Quiet = False,
    alone: Annotated[bool, Option("--alone", help="Under srun, summarise this task by itself.")] = False,
    no_stacks: Annotated[bool, Option("--no-stacks", help="Do not read the program's Python stacks.")] = False,
    pause_dcgm: Annotated[
        bool, Option("--pause-dcgm", help="Pause DCGM's counters on this node while a profiler runs.")
    ] = False,
    sampler: SamplerOptions,
) -> None:
    """Run a command, and say why its GPUs wait, and at which line. It keeps its streams, signals and exit status."""
    from fallow.api.watch import Watch, WatchOptions
    from fallow.monitor.watch.attached import Target
    from fallow.monitor.watch.command import exit_like, starting_environment

    # What goes wrong with the sampler is told in the summary, and never in the middle of the command's output.
    logging.getLogger("fallow.monitor").disabled = True
    if bool(command) + (pid is not None) + bool(follow) != 1:
        raise InputError("give a command, or --pid, or --follow. Write: fallow watch -- COMMAND")
    if length is not None and pid is None:
        raise InputError("--for needs --pid. To limit a command's time, write: fallow watch -- timeout 60 COMMAND")
    outputs = [path for path in (out, summary) if path]
    for path in outputs:
        check_writable(path, command[:1] if command else [follow])
    if follow:
        if record:
            raise InputError("--follow reads a recording, and cannot write one. Leave out --record.")
        _follow(follow, out, summary, quiet)
        return
    sampler = msgspec.structs.replace(sampler, probes=msgspec.structs.replace(sampler.probes, pause_dcgm=pause_dcgm))
    options = WatchOptions(record, alone or not command, not no_stacks, sampler)
    watching = Watch(options, starting_environment(), outputs)
    if pid is not None:
        target, length_s = Target(pid), None if length is None else seconds(length, "--for")
        if length_s == 0:
            raise InputError("--for must be more than 0.")
        if not quiet:
            print(
                f"fallow watch: attached to process {pid}. Ctrl-C ends the recording, and not the process.",
                file=sys.stderr,
            )
        watching.attach(target, length_s)
        _report(watching, out, summary, quiet)
        return
    status = watching.run(command or [], pass_signals=True)
    with only_warning():
        _report(watching, out, summary, quiet)
    sys.exit(exit_like(status))


def _follow(path: Path, out: Path | None, summary: Path | None, quiet: bool) -> None:
    """A terminal shows the summary in place. The files are written anew each time, and the last summary stays."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from fallow.api.watch import follow_recording
    from fallow.report.job.watched import watched_summary

    last = None
    with suppress(KeyboardInterrupt), Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        for last in follow_recording(path):
            _write(last, out, summary)
            live.update(Text("" if quiet else watched_summary(last), no_wrap=True), refresh=True)
    if last:
        _print(last, quiet)


def _report(watching: "Watch", out: Path | None, summary: Path | None, quiet: bool) -> None:
    watched = watching.summarise()
    if not watched:
        if watching.meeting and watching.task and not watching.task.rank and not quiet:
            print(
                f"fallow watch: the last task to end sums up all that are in {watching.meeting.folder}", file=sys.stderr
            )
        return
    try:
        if watching.speaks_for_all:
            _write(watched, out, summary)
    finally:
        _print(watched, quiet)


def _write(watched: "Watched", out: Path | None, summary: Path | None) -> None:
    from fallow.report.job.profile import profile_record
    from fallow.report.job.watched import watched_page
    from fallow.report.render.output import record_json

    if summary:
        write_text(summary, record_json(profile_record(watched)))
    if out:
        write_text(out, watched_page(watched))


def _print(watched: "Watched", quiet: bool) -> None:
    from fallow.report.job.watched import watched_summary

    if not quiet:
        sys.stderr.write(watched_summary(watched))
    print_notices(*watched.notices, quiet=quiet)
