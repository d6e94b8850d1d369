"""fallow mpi profile, fallow mpi reclaim and fallow mpi show"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fallow.cli.common.options import FormatOption, OutputFormat, mebibytes, percentage, seconds
from fallow.cli.common.printing import print_notices, print_result
from fallow.cli.common.wrapping import Quiet, RetryFailed, Summary, only_warning
from fallow.model.errors import InputError
from fallow.mpi.options import MpiOptions, ReclaimOptions, Strategy
from fallow.system.files import check_writable, write_text

if TYPE_CHECKING:
    from fallow.mpi.profile import MpiProfile

_Launch = Annotated[
    list[str],
    Argument(metavar="-- LAUNCH", help="Such as mpirun -n 4 ./solver, or srun ./solver.", show_default=False),
]
_Out = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with the heat map.")]
_Record = Annotated[Path | None, Option(metavar="DIR", help="Keep the ranks' records, for `fallow mpi show`.")]
_STORE_HELP = "In a Slurm job, add the summary to this store. Default: the configured one."
# A job needs only to enter the store, not to list it.
_Store = Annotated[Path | None, Option(metavar="DIR", readable=False, help=_STORE_HELP)]
_Mpicc = Annotated[str | None, Option(metavar="PATH", help="The compiler of the program's MPI. Default: found.")]


def profile(
    launch: _Launch,
    *,
    out: _Out = None,
    summary: Summary = None,
    record: _Record = None,
    store: _Store = None,
    mpicc: _Mpicc = None,
    quiet: Quiet = False,
) -> None:
    """Run an MPI program unchanged, and say where its ranks wait, for whom, and how much could be reclaimed."""
    _wrap(launch, MpiOptions(mpicc, record, store), None, out, summary, quiet)


def reclaim(
    launch: _Launch,
    *,
    guest: Annotated[
        str | None, Option(metavar="COMMAND", help="A shell command to run once beside each rank.")
    ] = None,
    tasks: Annotated[
        str | None, Option(metavar="FILE", help="Shell commands, one on each line, to share out. Resumes.")
    ] = None,
    strategy: Annotated[Strategy, Option(help="Be woken by the peer, or only spin and take timed naps.")] = "adaptive",
    budget: Annotated[
        str | None,
        Option(
            "--budget-pct", metavar="PERCENT", help="For adaptive: how much slower the program may run. Default: 2."
        ),
    ] = None,
    spin: Annotated[
        str | None, Option(metavar="DURATION", help="For sleep: spin this long first. Default: 50us.")
    ] = None,
    nap: Annotated[
        str | None, Option(metavar="DURATION", help="For sleep: each sleep's length. Default: 100us.")
    ] = None,
    logs: Annotated[
        Path | None, Option(metavar="DIR", help="For guests' output. Default: FILE.reclaim, or fallow-guests.")
    ] = None,
    guest_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most for each guest. Default: together, half of what is free.")
    ] = None,
    retry_failed: RetryFailed = False,
    out: _Out = None,
    summary: Summary = None,
    record: _Record = None,
    store: _Store = None,
    mpicc: _Mpicc = None,
    quiet: Quiet = False,
) -> None:
    """Run an MPI program unchanged, and other work in its waits. With no guest, waiting cores just sleep."""
    if strategy == "sleep" and budget is not None:
        raise InputError("--budget-pct needs --strategy adaptive: sleep keeps to no budget.")
    if strategy != "sleep" and (spin is not None or nap is not None):
        raise InputError("--spin and --nap need --strategy sleep: adaptive chooses its own.")
    chosen = ReclaimOptions(
        guest=guest,
        tasks=tasks,
        strategy=strategy,
        budget_pct=ReclaimOptions.budget_pct if budget is None else percentage(budget, "--budget-pct"),
        spin_s=ReclaimOptions.spin_s if spin is None else _short_time(spin, "--spin"),
        nap_s=ReclaimOptions.nap_s if nap is None else _short_time(nap, "--nap"),
        logs=logs,
        guest_memory_mib=None if guest_memory is None else mebibytes(guest_memory, "--guest-memory"),
        retry_failed=retry_failed,
    )
    _wrap(launch, MpiOptions(mpicc, record, store), chosen, out, summary, quiet)


def show(
    folder: Annotated[
        Path | None, Argument(metavar="DIR", help="From --record. Default: the newest run that goes on or was killed.")
    ] = None,
    *,
    out: _Out = None,
    form: FormatOption = OutputFormat.TABLE,
) -> None:
    """Show the profile of a launch that was recorded, is still running, or was killed."""
    from fallow.api.mpi import read_mpi_record, write_mpi_page
    from fallow.report.mpi.summary import launch_line, mpi_summary

    found = read_mpi_record(folder)
    if out:
        write_mpi_page(found, out)
    print_result(found, form, f"{launch_line(found)}\n{mpi_summary(found)}", found.by_site)


def _short_time(text: str, flag: str) -> float:
    """Parse a duration that must have a unit. A bare number would be minutes, as in Slurm, which nobody means here."""
    if text.strip().isdigit() and int(text):
        raise InputError(f"{flag}: give a unit, as in {text.strip()}us.")
    return seconds(text, flag)


def _wrap(
    launch: list[str],
    options: MpiOptions,
    chosen: ReclaimOptions | None,
    out: Path | None,
    summary: Path | None,
    quiet: bool,
) -> None:
    from fallow.api.mpi import MpiRun
    from fallow.monitor.watch.command import exit_like, starting_environment

    for path in filter(None, (out, summary)):
        check_writable(path, [*launch, chosen.tasks if chosen else None])
    if out and summary and out.resolve() == summary.resolve():
        raise InputError(f"{out} is named for two outputs. Give each its own file.")
    run = MpiRun(launch, options, chosen, starting_environment())
    status = run.run(pass_signals=True)
    with only_warning():
        _report(run.summarise(), out, summary, quiet)
    run.close()
    sys.exit(exit_like(status))


def _report(found: "MpiProfile", out: Path | None, summary: Path | None, quiet: bool) -> None:
    from fallow.api.mpi import write_mpi_page
    from fallow.report.mpi.summary import mpi_summary
    from fallow.report.render.output import as_record, record_json

    try:
        if summary:
            write_text(summary, record_json(as_record(found)))
        if out:
            write_mpi_page(found, out)
    finally:
        if not quiet:
            sys.stderr.write(mpi_summary(found))
        print_notices(*found.notices, quiet=quiet)
