"""Opening the worker pool that a command's options ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

from fallow.model.errors import InputError
from fallow.model.options import WorkerOptions
from fallow.workers.pool import LOCAL, WorkerPool


@contextmanager
def open_pool(options: WorkerOptions | None) -> Iterator[WorkerPool]:
    if options is None or options == WorkerOptions():
        yield LOCAL
        return
    try:
        from fallow.workers.on_dask import connected
        from fallow.workers.on_slurm import submitted
    except ImportError as error:
        flag = "--scheduler" if options.scheduler else "--slurm-workers"
        raise InputError(f"{flag} needs Dask ({error}). Install Fallow with its extra: 'fallow[dask]'") from error
    with connected(options.scheduler) if options.scheduler else submitted(options.slurm_workers or 1) as pool:
        yield pool
