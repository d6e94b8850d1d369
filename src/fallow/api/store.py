"""Adding to a store, and querying one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import polars as pl

from fallow.analysis.samples.job_usage import job_usage
from fallow.api.inputs import warn
from fallow.config import load_settings
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.inputs import Inputs, Source, Sources
from fallow.ingest.measurements import add_recordings
from fallow.ingest.sources import live_history, load_for_import
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import clipped
from fallow.model.jobs.history import History
from fallow.model.jobs.table import in_period, is_dated, owned_by
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SampleOptions, WorkerOptions
from fallow.slurm.sacct import SAVE_COMMAND
from fallow.store.damage import on_damage
from fallow.store.history import add_history
from fallow.store.measurements import read_daily
from fallow.store.query import run_query
from fallow.workers.opening import open_pool


@dataclass(frozen=True)
class Imported:
    """Counts of runs: in the sources, new to the store, replaced by a later record, and in the store now.

    Then counts of GPU samples: in the sources, and for times that the store did not have.
    """

    store: str
    read: int
    new: int
    updated: int
    total: int
    samples_read: int
    samples_new: int
    notices: tuple[Notice, ...]


def import_history(
    sources: Sources = None,
    *,
    store: Path | str | None = None,
    cluster: ClusterOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    samples: SampleOptions | None = None,
    workers: WorkerOptions | None = None,
    now: datetime | None = None,
) -> Imported:
    """Add the sources, or live Slurm if there are none, to a store. Doing it again changes nothing."""
    inputs = Inputs.of(sources, cluster=cluster, where=where, reading=reading, now=now)
    folder = inputs.settings.store_folder(store)
    damage: list[Notice] = []
    with open_pool(workers) as pool, on_damage(damage.append):
        history = _chosen(inputs, load_for_import(inputs, pool) if inputs.sources else live_history(inputs))
        added = add_history(folder, history)
        measured = add_recordings(folder, history.recordings, samples or SampleOptions(), inputs.where, pool)
    notices = (*history.notices, *damage, *measured.notices(), *_samples_left_behind(inputs.sources))
    counts = history.jobs.height, added.new, added.updated, added.total, measured.read, measured.new
    return Imported(str(folder), *counts, notices)


def _chosen(inputs: Inputs, history: History) -> History:
    where = inputs.where
    if history.jobs.height and not is_dated(history.jobs):
        raise InputError(f"without submit or start times, runs cannot be told apart in a store. See: {SAVE_COMMAND}")
    if inputs.cluster != ClusterOptions():
        history = replace(history, cluster=stated_cluster(inputs, history))
    if where.names and not history.jobs.filter(in_period(where)).select(owned_by(where).fill_null(False).all()).item():
        text = (
            "Only some users', accounts' or partitions' jobs were imported, so what other jobs held of the same nodes "
            "counts as idle. Import all of them, and choose among them in the report."
        )
        warnings = (Notice("warning", text, source=source) for source in history.sources)
        history = replace(history, notices=(*history.notices, *warnings))
    history = replace(
        history,
        jobs=history.jobs.filter(in_period(where), owned_by(where)),
        covers=clipped(history.covers, *where.seconds),
        estimated_covers=clipped(history.estimated_covers, *where.seconds),
    )
    if history.recordings and where.names:
        raise InputError("--user, --account and --partition choose jobs, not samples. Import the samples without them.")
    return history


def query_store(
    query: str, *, store: Path | str | None = None, on_notice: Callable[[Notice], None] = warn
) -> pl.DataFrame:
    """Run a query, in the SQL of Polars, over a store's tables. docs/formats.md lists them.

    Each damaged file that was skipped goes to `on_notice`, and by default becomes a Python warning.
    """
    folder = load_settings().store_folder(store)
    with on_damage(on_notice):
        return run_query(
            folder, query, {"usage": lambda history: job_usage(read_daily([folder], "summaries"), history.jobs)}
        )


def _samples_left_behind(sources: tuple[Source, ...]) -> list[Notice]:
    text = "Only this store's job history was imported. To bring its samples along, copy its folder nodes."
    return [Notice("warning", text, source=str(source)) for source in sources if Path(source, "nodes").is_dir()]
