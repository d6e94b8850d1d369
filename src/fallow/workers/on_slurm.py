"""A Dask cluster of Slurm jobs, which lasts for one command."""

import os
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask.config
from dask_jobqueue import SLURMCluster
from distributed import Client, SchedulerPlugin

from fallow.model.errors import FallowError, InputError
from fallow.slurm.commands import installed, run
from fallow.workers.on_dask import DaskPool, quietly

_DEFAULTS = {"cores": 1, "memory": "6GiB"}
_JOB_NAME, _ASK_SLURM_S = "fallow-worker", 5


@contextmanager
def submitted(count: int) -> Iterator[DaskPool]:
    if not installed("sbatch"):
        raise InputError("--slurm-workers needs sbatch, which is not on this machine. Use --scheduler ADDRESS.")
    with quietly(), ExitStack() as stack:
        try:
            # The folder holds the workers' keys and logs, and so must lie where their nodes see it.
            parent = Path(_setting("shared-temp-directory") or ".").expanduser().resolve()
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", ".fallow-workers-", parent, True)))
            cluster = SLURMCluster(**_options(folder))
        except (OSError, ValueError) as error:
            advice = "Run the command in a folder that you may write to, and check Dask's jobqueue.slurm settings."
            raise InputError(f"cannot prepare Dask's workers: {error}. {advice}") from error
        stack.callback(_close, cluster)
        client = Client(cluster, set_as_default=False)
        stack.callback(client.close)
        jobs = _Jobs(cluster, count, folder)
        jobs.submit()
        pool = DaskPool(client, jobs.replace_if_ended)
        pool.wait_for_a_worker()
        yield pool


def _setting(name: str) -> Any:
    return dask.config.get(f"jobqueue.slurm.{name}", None)


def _options(folder: Path) -> dict[str, Any]:
    """SLURMCluster's arguments. Dask's own settings name the partition, account, time limit and network."""
    if shlex.quote(str(folder)) != str(folder):
        raise ValueError(f"dask-jobqueue cannot put the name {folder.parent} in a job script")
    sizes = {name: _setting(name) or default for name, default in _DEFAULTS.items()}
    return sizes | {
        "job_name": _JOB_NAME,
        "processes": _setting("processes") or sizes["cores"],
        # Whoever reaches an open scheduler can run code as its owner, and login nodes have many users.
        "security": True,
        "scheduler_options": {"dashboard": False, "dashboard_address": "127.0.0.1:0"} | _setting("scheduler-options"),
        "shared_temp_directory": str(folder),
        "log_directory": str(folder),
        "job_script_prologue": ["export POLARS_MAX_THREADS=1 OPENBLAS_NUM_THREADS=1", *_setting("job-script-prologue")],
        # Dask pauses a worker near its memory limit, and never resumes it if Dask does not manage that memory.
        "worker_extra_args": ["--memory-limit", "0", "--no-dashboard", *_setting("worker-extra-args")],
        "silence_logs": "critical",
    }


class _Jobs(SchedulerPlugin):  # type: ignore[misc]
    def __init__(self, cluster: SLURMCluster, count: int, folder: Path) -> None:
        self._cluster, self._count, self._folder = cluster, count, folder
        self._ids: list[str] = []
        self._asked = time.monotonic()
        self._any_joined = False
        cluster.scheduler.add_plugin(self)

    def add_worker(self, scheduler: object, worker: str) -> None:
        self._any_joined = True

    def submit(self) -> None:
        self._any_joined = False
        try:
            for count in (0, self._count):
                self._cluster.sync(self._scale, count)
        except RuntimeError as error:
            raise InputError(f"Slurm refused a worker's job: {str(error).rpartition('stderr:')[2].strip()}") from error
        self._ids = [job.job_id for job in self._cluster.workers.values()]

    async def _scale(self, count: int) -> None:
        self._cluster.scale(jobs=count)
        await self._cluster

    def replace_if_ended(self) -> None:
        """Resubmit once all jobs have ended, as by time limit or preemption. Raise if no worker ever connected."""
        if time.monotonic() < self._asked + _ASK_SLURM_S:
            return
        self._asked = time.monotonic()
        # Dask's sbatch follows this variable, which `run` clears.
        clusters = [f"--clusters={name}"] if (name := os.environ.get("SLURM_CLUSTERS")) else []
        if set(run(["squeue", *clusters, "--me", "-h", "-n", _JOB_NAME, "-o", "%i"]).decode().split()) & set(self._ids):
            return
        if not self._any_joined:
            logs = sorted(self._folder.glob("*.err"))
            said = logs[-1].read_text(errors="replace").strip()[-1000:] if logs else ""
            why = f"One said: {said}" if said else f"They left no log. Do their nodes see {self._folder.parent}?"
            raise FallowError(f"the workers' jobs ({', '.join(self._ids[:5])}) ended before any connected. {why}")
        self.submit()


def _close(cluster: SLURMCluster) -> None:
    """Close the cluster, ignoring the error that a job which Slurm refused raises again here."""
    with suppress(RuntimeError, AssertionError):
        cluster.close()
