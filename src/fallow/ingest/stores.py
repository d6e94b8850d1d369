"""Reading each of a store's clusters, whole or a month at a time."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from fallow.analysis.samples.matching import MATCHED_BY
from fallow.analysis.usage.totals import JobBatch
from fallow.ingest.choosing import UNNAMED, split
from fallow.model.jobs.history import History
from fallow.model.jobs.table import SCHEMA
from fallow.model.notices import Notice
from fallow.model.timeline import ALWAYS
from fallow.store.clusters import cluster_of, store_folders
from fallow.store.damage import on_damage
from fallow.store.folder import check_store
from fallow.store.history import read_store
from fallow.store.job_files import UNDATED, month_file, month_span, read_or_skip, stored_months
from fallow.store.parquet import reading

# Reading with this gives one job of each cluster, and all else that a store knows.
OUTLINE = pl.lit(False)


def stored_parts(store: Path, wanted: pl.Expr | None = None) -> list[History]:
    """A part for each cluster in each of the store's folders, with at least the `wanted` jobs."""
    check_store(store)
    with reading():
        folders = store_folders(store)
    wanted = None if wanted is None else wanted | pl.col("cluster").is_first_distinct()
    root, *inner = (_read(folder, wanted) for folder in folders)
    parts = split(root)
    if root.jobs.height and any(history.jobs.height for history in inner):
        parts = [replace(part, cluster_name=part.cluster_name or UNNAMED) for part in parts]
    # Samples that name no cluster lie in the store's own folder.
    parts += [
        replace(history, cluster_name=cluster_of(folder), sources=root.sources, stores=(*root.stores, *history.stores))
        for folder, history in zip(folders[1:], inner, strict=True)
    ]
    if not (store / "nodes").exists():
        return parts
    return [replace(part, other_jobs=_jobs_of_others(part, parts)) for part in parts]


def _read(folder: Path, wanted: pl.Expr | None) -> History:
    damage: list[Notice] = []
    with on_damage(damage.append):
        history = read_store(folder, wanted)
    return replace(history, notices=(*damage, *history.notices))


def _jobs_of_others(own: History, parts: list[History]) -> pl.DataFrame | None:
    others = [
        part.jobs.select(MATCHED_BY).with_columns(cluster=pl.lit(part.cluster_name))
        for part in parts
        if part.jobs.height and part.cluster_name not in (own.cluster_name, None)
    ]
    return pl.concat(others) if others else None


def stored_jobs(store: Path, cluster_name: str | None, wanted: pl.Expr) -> pl.DataFrame:
    """The `wanted` jobs of one cluster, or of all."""
    parts = (
        part for part in stored_parts(store, wanted) if not cluster_name or part.cluster_name in (cluster_name, None)
    )
    return pl.concat([History().jobs, *(with_name(part).jobs.filter(wanted) for part in parts)])


def can_stream(parts: list[History]) -> bool:
    """Whether each cluster's jobs have a folder to themselves, and all have a month."""
    folders = [part.stores[-1] for part in parts if part.jobs.height]
    return len(set(folders)) == len(folders) and not any(UNDATED in stored_months(folder) for folder in folders)


def job_batches(parts: list[History], history: History) -> Iterator[JobBatch]:
    """The jobs of one of a store's clusters, a month of submissions at a time."""
    with_jobs = [part for part in parts if part.jobs.height]
    own = {part.stores[-1] for part in with_jobs if part.cluster_name in (history.cluster_name, None)}
    others = {part.stores[-1]: part.cluster_name for part in with_jobs if history.other_jobs is not None}
    months = sorted({month for folder in {*own, *others} for month in stored_months(folder)})

    def read(folder: Path, month: str) -> pl.DataFrame:
        found = read_or_skip(month_file(folder, month), SCHEMA)
        return History().jobs if found is None else found

    for month, following in zip(months, [*months[1:], None], strict=False):
        theirs = [
            read(folder, month).select(MATCHED_BY).with_columns(cluster=pl.lit(name))
            for folder, name in others.items()
            if folder not in own
        ]
        jobs = pl.concat([History().jobs, *(read(folder, month) for folder in own)])
        yield JobBatch(
            jobs, pl.concat(theirs) if theirs else None, month_span(following)[0] if following else ALWAYS[1]
        )


def with_name(history: History) -> History:
    """The history with its cluster's name in each job that has none."""
    if history.cluster_name in (None, UNNAMED):
        return history
    return replace(history, jobs=history.jobs.with_columns(pl.col("cluster").fill_null(history.cluster_name)))
