"""What works on this machine, and how to fix the rest."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fallow.config import load_settings
from fallow.model.errors import FallowError
from fallow.model.notices import Notice
from fallow.monitor.checkup import Check, attribution_checks, host_checks, probe_checks, try_sampler
from fallow.monitor.options import MonitorOptions, this_node
from fallow.mpi.build import built_library, choose_compiler, library_path
from fallow.mpi.launch import homes
from fallow.slurm import commands
from fallow.slurm.gres import find_numbering
from fallow.store.folder import check_store


@dataclass(frozen=True)
class Diagnosis:
    node: str
    checks: tuple[Check, ...]
    notices: tuple[Notice, ...]


def check_machine(store: Path | str | None = None, options: MonitorOptions | None = None) -> Diagnosis:
    """Try what the monitor would do with these options, for a second, and change nothing."""
    options = options or MonitorOptions()
    node = options.node or this_node()
    trial = try_sampler(options.sampler)
    checks = (
        *probe_checks(trial),
        *attribution_checks(trial.found.devices, find_numbering(node, options.gres_conf), options.hooks),
        *host_checks(),
        _mpi_check(),
        *_site_checks(store or load_settings().store),
    )
    text = "A probe that is marked experimental has been tested only against a stand-in for its library."
    return Diagnosis(node, checks, (Notice("note", text),) if any(check.experimental for check in checks) else ())


def _mpi_check() -> Check:
    """Builds the library as a first launch would, unless that has been done."""
    try:
        compiler = choose_compiler((), None, os.environ)
    except FallowError as error:
        return Check("mpi", "library", "absent", str(error))
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = (home for home in homes(os.environ) if library_path(compiler, home, os.environ).exists())
            built_library(compiler, next(built, Path(folder)), os.environ)
    except FallowError as error:
        return Check("mpi", "library", "problem", str(error))
    return Check("mpi", "library", "works", f"It builds with {compiler.path}, of {compiler.implementation}.")


def _site_checks(store: Path | str | None) -> Iterator[Check]:
    if commands.installed("sacct"):
        yield Check("site", "slurm", "works", "sacct is installed. `fallow jobs --since 1h` tries it.")
    else:
        yield Check("site", "slurm", "absent", "There is no sacct. Save history on the cluster with `fallow collect`.")
    if not store:
        yield Check("site", "store", "absent", "None is configured. Name one with --store.")
        return
    if not os.path.lexists(store) and os.access(Path(store).parent, os.W_OK):
        yield Check("site", "store", "absent", f"{store} does not exist yet. The monitor or an import will make it.")
        return
    try:
        check_store(Path(store))
    except (FallowError, OSError) as error:
        yield Check("site", "store", "problem", str(error))
    else:
        access = "read and write" if os.access(store, os.W_OK) else "only read"
        yield Check("site", "store", "works", f"This user can {access} {store}.")
