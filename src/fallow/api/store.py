"""Adding to a store, and querying one."""

from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from pathlib import Path

import polars as pl

from fallow.analysis.job_usage import job_usage
from fallow.api.inputs import Sources, as_list, current, read_sources
from fallow.config import store_folder
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.measurements import add_recordings
from fallow.ingest.sources import Source, live_history
from fallow.model.coverage import clipped
from fallow.model.errors import InputError
from fallow.model.jobs import in_period, is_dated, owned_by
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SampleOptions
from fallow.slurm.sacct import SAVE_COMMAND
from fallow.store.history import add_history
from fallow.store.measurements import read_daily
from fallow.store.query import run_query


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
    now: datetime | None = None,
) -> Imported:
    """Add the sources, or live Slurm if there are none, to a store. Doing it again changes nothing."""
    folder = store_folder(store)
    where = where or Filter()
    history = read_sources(sources, reading, where, now) if as_list(sources) else live_history(where, now=current(now))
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
    if history.recordings and where.names:
        raise InputError("--user, --account and --partition choose jobs, not samples. Import the samples without them.")
    added = add_history(folder, history)
    measured = add_recordings(folder, chain(*history.recordings), samples or SampleOptions(), where)
    notices = (*history.notices, *measured.notices(), *_samples_left_behind(as_list(sources)))
    counts = history.jobs.height, added.new, added.updated, added.total, measured.read, measured.new
    return Imported(str(folder), *counts, notices)


def query_store(query: str, *, store: Path | str | None = None) -> pl.DataFrame:
    """Run a query, in the SQL of Polars, over a store's tables. docs/formats.md lists them."""
    folder = store_folder(store)
    return run_query(
        folder, query, {"usage": lambda history: job_usage(read_daily([folder], "summaries"), history.jobs)}
    )


def _samples_left_behind(sources: list[Source]) -> list[Notice]:
    text = "Only this store's job history was imported. To bring its samples along, copy its folder nodes."
    return [Notice("warning", text, source=str(source)) for source in sources if Path(source, "nodes").is_dir()]
