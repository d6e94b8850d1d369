"""Where a store keeps its clusters. Each after the first is a store of its own inside it. Nothing here loads Polars."""

from pathlib import Path
from urllib.parse import unquote

from fallow.store.access import CLUSTERS, MARKER, is_cluster_folder
from fallow.store.states import folder_name


def cluster_folder(store: Path, name: str | None) -> Path:
    return store / CLUSTERS / folder_name(name) if name else store


def store_folders(store: Path) -> list[Path]:
    """The store itself, and its clusters' folders."""
    inner = sorted((store / CLUSTERS).iterdir()) if (store / CLUSTERS).is_dir() else []
    return [store, *(folder for folder in inner if (folder / MARKER).exists())]


def cluster_of(folder: Path) -> str | None:
    """The cluster that a folder is named for. The store itself has no such name."""
    return unquote(folder.name) if is_cluster_folder(folder) else None


def state_folders(store: Path, name: str | None) -> list[Path]:
    """Where a cluster's monitors publish. One that is given no name publishes for the store's first cluster."""
    own = cluster_folder(store, name)
    return [own] if (own / "jobs").exists() else list(dict.fromkeys([store, own]))
