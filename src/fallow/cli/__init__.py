"""The command line. Each command parses its arguments, calls one function of `fallow.api`, and prints."""

import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fallow import __version__
from fallow.cli import (
    capacity,
    collect,
    demo,
    doctor,
    import_,
    imports,
    job,
    jobs,
    login,
    monitor,
    mpi,
    notify,
    pack,
    predict,
    price,
    recommend,
    report,
    serve,
    simulate,
    sql,
    top,
    usage,
    watch,
    whatif,
)
from fallow.cli.common.command import GroupWithDefault, as_command

MAX_THREADS = 8

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# What follows the first word of a wrapped command is that command's own, even without `--`.
_WRAPPING = (watch.watch, mpi.profile, mpi.reclaim)


def _add(group: typer.Typer, *functions: Callable[..., None], **settings: Any) -> None:
    for function in functions:
        context = {"allow_interspersed_args": function not in _WRAPPING}
        group.command(function.__name__.rstrip("_"), context_settings=context, **settings)(as_command(function))


_add(app, report.report, demo.demo, usage.usage, jobs.jobs, job.job, notify.notify, simulate.simulate)
_add(app, whatif.whatif, capacity.capacity, recommend.recommend, predict.predict, collect.collect, import_.import_)
_add(app, imports.imports, sql.sql, top.top, serve.serve, login.login, watch.watch, monitor.monitor, doctor.doctor)
for _default, _other in ((price.price, price.measure), (pack.pack, pack.calibrate)):
    _name = f"`fallow {_default.__name__} {_other.__name__}`"
    _group = typer.Typer(cls=GroupWithDefault, help=f"{_default.__doc__} See also {_name}.")
    app.add_typer(_group, name=_default.__name__)
    _add(_group, _default, hidden=True, epilog=f"{_name}: {_other.__doc__}")
    _add(_group, _other)
_mpi = typer.Typer(no_args_is_help=True, help="Say where an MPI program's ranks wait, and run other work in the waits.")
app.add_typer(_mpi, name="mpi")
_add(_mpi, mpi.profile, mpi.reclaim, mpi.show)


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
