"""The GPUs and the jobs now."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fallow.config import load_settings
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import as_cluster_name, as_names
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.present.cluster import ClusterView
from fallow.present.machine import NoGpuError, sampling_machine
from fallow.present.snapshot import Snapshot
from fallow.slurm.commands import installed
from fallow.store.clusters import cluster_of, store_folders
from fallow.store.folder import check_store

# A monitor publishes its node's state every 15 s.
_MACHINE_EVERY_S, _CLUSTER_EVERY_S = 1, 5


def follow_gpus(
    job_id: str | None = None,
    *,
    store: Path | str | None = None,
    users: Sequence[str] = (),
    cluster_name: str | None = None,
    local: bool = False,
) -> Generator[Snapshot, None, None]:
    """A snapshot at once, and then one every few seconds until the iterator is closed.

    They are of the cluster if a store can be read or a job or user is named. Else they are of this machine's GPUs,
    or without any, of what Slurm knows. `local` asks for this machine's in any case.
    """
    if local and (job_id or store or users or cluster_name):
        raise InputError("--local shows this machine's GPUs, and takes no job, --store, --user or --cluster-name.")
    notices = list[Notice]()
    folders = [] if local else _folders(store, as_cluster_name(cluster_name), notices)
    with ExitStack() as stack:
        look: Callable[[], Snapshot] | None = None
        if local or not (folders or job_id or users):
            try:
                look = stack.enter_context(sampling_machine(SamplerOptions())).snapshot
            except NoGpuError:
                if local or not installed("squeue"):
                    raise
        if not (look or folders or installed("squeue")):
            raise InputError("finding a job needs Slurm's commands, or the monitors' store with --store.")
        look, every_s = (look, _MACHINE_EVERY_S) if look else (ClusterView(folders).snapshot, _CLUSTER_EVERY_S)
        while True:
            found = look().only(job_id, as_names(users))
            yield replace(found, notices=(*notices, *found.notices))
            time.sleep(every_s)


def _folders(store: Path | str | None, cluster_name: str | None, notices: list[Notice]) -> list[Path]:
    """Where the monitors publish. The site's configured store may well be closed to this user."""
    if not (named := store or load_settings().store):
        return []
    try:
        check_store(folder := Path(named))
        folders = store_folders(folder)
    except (InputError, OSError) as error:
        if store:
            raise
        notices.append(Notice("note", "The site's store cannot be read.", (str(error),)))
        return []
    return [own for own in folders if cluster_name is None or cluster_of(own) in (None, cluster_name)]
