"""Adding to a store, and querying one."""

from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import polars as pl

from fallow.api.inputs import Sources, as_list, current, read_history
from fallow.config import load_settings
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.sources import live_history
from fallow.model.coverage import clipped
from fallow.model.errors import InputError
from fallow.model.jobs import in_period, is_dated, owned_by
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions
from fallow.slurm.sacct import SAVE_COMMAND
from fallow.store.history import add_history
from fallow.store.query import run_query


@dataclass(frozen=True)
class Imported:
    """Counts of runs: in the sources, new to the store, replaced by a later record, and in the store now."""

    store: str
    read: int
    new: int
    updated: int
    total: int
    notices: tuple[Notice, ...]


def import_history(
    sources: Sources = None,
    *,
    store: Path | str | None = None,
    cluster: ClusterOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Imported:
    """Add the sources, or live Slurm if there are none, to a store. Doing it again changes nothing."""
    folder = _store_folder(store)
    where = where or Filter()
    history = read_history(sources, reading, where, now) if as_list(sources) else live_history(where, now=current(now))
    if history.jobs.height and not is_dated(history.jobs):
        raise InputError(f"without submit or start times, runs cannot be told apart in a store. See: {SAVE_COMMAND}")
    if cluster and cluster != ClusterOptions():
        history = replace(history, cluster=stated_cluster(cluster, history))
    history = replace(
        history,
        jobs=history.jobs.filter(in_period(where), owned_by(where)),
        covers=clipped(history.covers, *where.seconds),
        estimated_covers=clipped(history.estimated_covers, *where.seconds),
    )
    added = add_history(folder, history)
    return Imported(str(folder), history.jobs.height, added.new, added.updated, added.total, history.notices)


def query_store(query: str, *, store: Path | str | None = None) -> pl.DataFrame:
    """Run a query, in the SQL of Polars, over the tables `jobs` and `outages`."""
    return run_query(_store_folder(store), query)


def _store_folder(store: Path | str | None) -> Path:
    folder = store or load_settings().store
    if not folder:
        raise InputError('no store was named. Give --store DIR, or set store = "DIR" in ~/.config/fallow/config.toml.')
    return Path(folder)
