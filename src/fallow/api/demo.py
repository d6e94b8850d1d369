"""The generated cluster as a store, on which any command can be rehearsed."""

import secrets
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.demo.cluster import generate_history, slurm_listings
from fallow.demo.present import LiveDemo
from fallow.demo.samples import as_timeline, generate_measurements
from fallow.formats.collection import SNAPSHOT_TIME
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.samples.usage import GAPS, HOST_SAMPLES, PROCESSES, SAMPLES, USAGE, Digest
from fallow.store.folder import locked_store
from fallow.store.history import add_history
from fallow.store.imports import Entry
from fallow.store.measurements import add_daily, add_digest


def save_demo(store: Path | str, seed: int = 1) -> None:
    """Write the demo's jobs, settings and measurements to a new store. Whatever is made of it is labelled generated."""
    folder = Path(store)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already, and generated jobs must not mix with real ones. Name a new folder.")
    history = generate_history(seed)
    usage, periods = generate_measurements(history, seed)
    _save(folder, history, as_timeline(usage), periods)


def save_live_demo(folder: Path, seed: int = 1, now: datetime | None = None) -> LiveDemo:
    """The same cluster with a history that ends now, and with samples of its last minutes."""
    demo = LiveDemo.of(seed, now or datetime.now(UTC).replace(microsecond=0))
    _save(folder, demo.history, demo.timeline, demo.periods)
    nothing = Digest(*(pl.DataFrame(schema=schema) for schema in (SAMPLES, HOST_SAMPLES, USAGE, PROCESSES, GAPS)))
    for (node,), rows in demo.samples(seed).group_by("node"):
        add_digest(folder, node, "generated", "samples", replace(nothing, samples=rows))
    return demo


def _save(folder: Path, history: History, timeline: pl.DataFrame, periods: pl.DataFrame) -> None:
    taken = datetime.fromtimestamp(history.covers[0][0], UTC).strftime(SNAPSHOT_TIME)
    history = replace(history, snapshots={taken: slurm_listings()})
    with locked_store(folder):
        add_history(folder, history, Entry(secrets.token_hex(4), datetime.now(UTC), history.sources, None))
        for table, rows in (("periods", periods), ("timeline", timeline)):
            for (node,), own in rows.group_by("node"):
                add_daily(folder, node, table, "generated", "demo", own)
