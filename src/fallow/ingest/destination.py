"""Which of a store's folders an import of one cluster belongs in."""

from pathlib import Path

from fallow.ingest.choosing import UNNAMED, are_apart
from fallow.ingest.stores import OUTLINE, stored_parts
from fallow.model.errors import InputError
from fallow.model.jobs.history import ANONYMIZED, MIXED_ALIASES, History
from fallow.model.units import listed
from fallow.store.clusters import cluster_folder, store_folders
from fallow.store.history import read_store
from fallow.store.job_files import stored_months


def destination(store: Path, history: History) -> Path:
    """The folder for one cluster's history. A store's first cluster lies in the store's own folder."""
    if history.jobs.height:
        _keep_aliases_apart(store_folders(store), history)
    if store_folders(store) == [store] and not stored_months(store) and not any(store.glob("slurm/*/")):
        return store
    parts = [part for part in stored_parts(store, OUTLINE) if part.jobs.height or part.snapshots]
    name, names = history.cluster_name, list(dict.fromkeys(part.cluster_name for part in parts))
    at_root = [part.cluster_name for part in parts if len(part.stores) == 1]
    if name is None:
        if len(names) > 1:
            known = listed([found or UNNAMED for found in names])
            raise InputError(f"{store} holds the clusters {known}, and the source names none. Give --cluster-name.")
        return store if at_root or not names else cluster_folder(store, names[0])
    if at_root == [name] or not (at_root or name in names):
        return store
    if at_root == [None] and not are_apart(history.jobs, read_store(store).jobs):
        return store
    return cluster_folder(store, name)


def _keep_aliases_apart(folders: list[Path], history: History) -> None:
    stored = {path.parent.name for folder in folders for path in folder.glob(f"slurm/*/{ANONYMIZED}")}
    new = set(history.snapshots) if history.is_anonymized else set()
    if stored != new and (stored or any(map(stored_months, folders))):
        raise InputError(f"{MIXED_ALIASES} Import into a new store.")
