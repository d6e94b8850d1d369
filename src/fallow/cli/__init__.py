"""The command line. Each command parses its arguments, calls one function of `fallow.api`, and prints."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from fallow import __version__
from fallow.cli import (
    collect,
    demo,
    doctor,
    import_,
    job,
    jobs,
    monitor,
    mpi,
    notify,
    pack,
    predict,
    price,
    recommend,
    report,
    simulate,
    sql,
    watch,
)
from fallow.cli.command import as_command
from fallow.cli.names import Commands

MAX_THREADS = 8

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "report": report.report,
    "demo": demo.demo,
    "jobs": jobs.jobs,
    "job": job.job,
    "notify": notify.notify,
    "simulate": simulate.simulate,
    "recommend": recommend.recommend,
    "predict": predict.predict,
    "price": price.price,
    "price measure": price.measure,
    "collect": collect.collect,
    "import": import_.import_,
    "sql": sql.sql,
    "watch": watch.watch,
    "pack": pack.pack,
    "pack calibrate": pack.calibrate,
    "mpi profile": mpi.profile,
    "mpi reclaim": mpi.reclaim,
    "mpi show": mpi.show,
    "monitor": monitor.monitor,
    "doctor": doctor.doctor,
}
_WRAPPING = ("watch", "mpi profile", "mpi reclaim")
for _name, _function in _COMMANDS.items():
    # What follows the first word of a wrapped command is that command's own, even without `--`.
    app.command(_name, context_settings={"allow_interspersed_args": _name not in _WRAPPING})(as_command(_function))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fallow {__version__}")
        raise typer.Exit


@app.callback()
def _fallow(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the capacity that lies idle in a Slurm cluster. Start with `fallow report`, or with `fallow demo`."""


def main() -> None:
    # Login nodes have hundreds of cores and a limit on processes.
    os.environ.setdefault("POLARS_MAX_THREADS", str(min(MAX_THREADS, len(os.sched_getaffinity(0)))))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A closed standard stream's number would go to the next file that is opened.
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    app(prog_name="fallow")
