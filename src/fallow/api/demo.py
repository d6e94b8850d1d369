"""The generated cluster as a store, on which any command can be rehearsed."""

import secrets
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from fallow.demo.cluster import START, generate_history, slurm_listings
from fallow.demo.samples import generate_measurements
from fallow.formats.collection import SNAPSHOT_TIME
from fallow.model.errors import InputError
from fallow.store.folder import locked_store
from fallow.store.history import add_history
from fallow.store.imports import Entry
from fallow.store.measurements import add_daily


def save_demo(store: Path | str, seed: int = 1) -> None:
    """Write the demo's jobs, settings and measurements to a new store. Whatever is made of it is labelled generated."""
    folder = Path(store)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already, and generated jobs must not mix with real ones. Name a new folder.")
    history = replace(generate_history(seed), snapshots={START.strftime(SNAPSHOT_TIME): slurm_listings()})
    usage, periods = generate_measurements(history, seed)
    with locked_store(folder):
        add_history(folder, history, Entry(secrets.token_hex(4), datetime.now(UTC), history.sources, None))
        for table, rows in (("periods", periods), ("timeline", usage)):
            for (node,), own in rows.group_by("node"):
                add_daily(folder, node, table, "generated", "demo", own)
