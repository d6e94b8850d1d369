"""The GPUs and the jobs now."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from fallow.config import load_settings
from fallow.model.errors import FallowError, InputError
from fallow.model.notices import Notice
from fallow.model.options import as_cluster_name, as_names
from fallow.monitor.sampling.messages import SamplerOptions
from fallow.present.cluster import ClusterView
from fallow.present.machine import NoGpuError, sampling_machine
from fallow.present.slurm import ask_cluster_name
from fallow.present.snapshot import Snapshot
from fallow.slurm.commands import installed
from fallow.store.clusters import state_folders, store_folders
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
    own_name = cache(partial(_own_name, notices))
    folders = [] if local else _folders(store, name := as_cluster_name(cluster_name), own_name, notices)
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
        every_s = _MACHINE_EVERY_S if look else _CLUSTER_EVERY_S
        look = look or ClusterView(folders, is_local=not name or own_name() == name).snapshot
        while True:
            found = look().only(job_id, as_names(users))
            yield replace(found, notices=(*notices, *found.notices))
            time.sleep(every_s)


def _own_name(notices: list[Notice]) -> str | None:
    try:
        return ask_cluster_name() if installed("scontrol") else None
    except FallowError:
        notices.append(Notice("warning", "Slurm did not say which cluster this is."))
        return None


def _folders(
    store: Path | str | None, name: str | None, own_name: Callable[[], str | None], notices: list[Notice]
) -> list[Path]:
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
    if not folders[1:] or (name := name or own_name()):
        return state_folders(folder, name)
    if len(monitored := [own for own in folders if (own / "nodes").exists()]) > 1:
        raise InputError("the store has monitors of several clusters. Choose one with --cluster-name.")
    return monitored or [folder]
