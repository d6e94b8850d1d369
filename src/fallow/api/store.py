"""Adding to a store, and taking an import back."""

import secrets
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.config import load_settings
from fallow.ingest.choosing import only_one
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.destination import destination
from fallow.ingest.inputs import Inputs, Source, Sources
from fallow.ingest.measurements import AddedSamples, add_recordings, check_given_job, check_node
from fallow.ingest.site import full_filter
from fallow.ingest.sources import load_for_import
from fallow.ingest.stores import with_name
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import clipped
from fallow.model.jobs.history import SHIFTED, History
from fallow.model.jobs.runs import shifted_twins
from fallow.model.jobs.table import TIME, in_period, is_dated, owned_by
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SampleOptions, WorkerOptions
from fallow.model.units import counted, listed
from fallow.slurm.sacct import SAVE_COMMAND
from fallow.store.clusters import cluster_of, store_folders
from fallow.store.damage import on_damage
from fallow.store.folder import check_store, locked_store, opened_cluster
from fallow.store.history import add_history
from fallow.store.imports import Entry, read_entries
from fallow.store.job_files import count_runs
from fallow.store.removal import remove_entry
from fallow.workers.opening import open_pool

_COUNTS = ("new", "updated", "samples")


@dataclass(frozen=True)
class Imported:
    """Counts of runs: in the sources, new to the store, replaced by a later record, and in the store now.

    Then counts of GPU samples: in the sources, and for times that the store did not have.
    `import_id` is for `remove_import`, and is None if it only repeated an earlier import.
    """

    store: str
    read: int
    new: int
    updated: int
    total: int
    samples_read: int
    samples_new: int
    notices: tuple[Notice, ...]
    import_id: str | None = None


@dataclass(frozen=True)
class Removed:
    """Counts of runs that left the store and that are in it now, and of the GPU samples that the import had added."""

    store: str
    import_id: str
    removed: int
    total: int
    samples_removed: int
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
    inputs, samples = (
        Inputs.of(sources, cluster=cluster, where=where, reading=reading, now=now),
        samples or SampleOptions(),
    )
    folder, damage = inputs.settings.store_folder(store), list[Notice]()
    with open_pool(workers) as pool, on_damage(damage.append):
        histories = load_for_import(inputs, pool)
        if inputs.cluster != ClusterOptions():
            histories = [replace(history := only_one(histories), cluster=stated_cluster(inputs, history))]
        histories = [_chosen(inputs, with_name(history)) for history in histories]
        jobs, recordings = pl.concat(history.jobs for history in histories), histories[0].recordings
        check_node(recordings, samples)
        with locked_store(folder):
            entry = Entry(secrets.token_hex(4), datetime.now(UTC), _sources_of(histories), samples.job)
            check_given_job(folder, recordings, samples, inputs.where, jobs)
            added = [add_history(_folder_for(folder, history), history, entry) for history in histories]
            measured = add_recordings(folder, recordings, samples, inputs.where, entry, pool)
            if recordings and not (measured.has_values or jobs.height):
                _take_back(folder, entry.id)
                raise InputError(_nothing_measured(histories[0], measured, inputs.where))
            is_recorded = any(found.id == entry.id for _, found in _entries(folder))
            total = sum(map(count_runs, store_folders(folder)))
    notices = [*(notice for history in histories for notice in history.notices), *damage, *measured.notices()]
    if recordings and not measured.has_values:
        notices.append(
            Notice("warning", f"Only jobs were stored: {_nothing_measured(histories[0], measured, inputs.where)}")
        )
    return Imported(
        str(folder),
        *(jobs.height, sum(part.new for part in added), sum(part.updated for part in added), total),
        *(measured.read, measured.new),
        notices=tuple(dict.fromkeys([*notices, *_samples_left_behind(inputs.sources)])),
        import_id=entry.id if is_recorded else None,
    )


def list_imports(store: Path | str | None = None) -> pl.DataFrame:
    """The imports that can be taken back, oldest first: their sources, `new` and `updated` runs, and new `samples`."""
    check_store(folder := load_settings().store_folder(store))
    rows = [(e.id, e.time, e.new, e.updated, e.samples, ", ".join(e.sources)) for _, e in _entries(folder)]
    schema = {"import_id": pl.String(), "time": TIME, **dict.fromkeys(_COUNTS, pl.Int64()), "sources": pl.String()}
    entries = (
        pl.DataFrame(rows, schema, orient="row").group_by("import_id", "time", "sources", maintain_order=True).sum()
    )
    return entries.select(*schema).sort("time", maintain_order=True)


def remove_import(import_id: str, *, store: Path | str | None = None) -> Removed:
    """Take an import back. Runs that a later import has read too stay."""
    check_store(folder := load_settings().store_folder(store))
    damage: list[Notice] = []
    with locked_store(folder), on_damage(damage.append):
        if not (found := [(own, entry) for own, entry in _entries(folder) if entry.id == import_id.strip().lower()]):
            raise InputError(f"{folder} has no import {import_id!r}. List them with: fallow imports --store {folder}")
        before = sum(map(count_runs, store_folders(folder)))
        kept_samples = sum(remove_entry(own, entry) for own, entry in found)
        total = sum(map(count_runs, store_folders(folder)))
    if (kept := sum(entry.new for _, entry in found) - (before - total)) > 0:
        damage.append(Notice("note", f"Kept {counted(kept, 'run')} that a later import also read."))
    if kept_samples:
        text = f"Kept {counted(kept_samples, 'sample')} that another import also stored."
        damage.append(Notice("note", f"{text} To give them to another job, import them again with --job."))
    samples = max(0, sum(entry.samples for _, entry in found) - kept_samples)
    return Removed(str(folder), found[0][1].id, before - total, total, samples, tuple(damage))


def _take_back(store: Path, import_id: str) -> None:
    for folder, entry in _entries(store):
        if entry.id == import_id:
            remove_entry(folder, entry)


def _entries(store: Path) -> list[tuple[Path, Entry]]:
    return [(folder, entry) for folder in store_folders(store) for entry in read_entries(folder)]


def _sources_of(histories: list[History]) -> tuple[str, ...]:
    sources = (source for history in histories for source in history.sources)
    return tuple(dict.fromkeys(source.encode(errors="backslashreplace").decode() for source in sources))


def _folder_for(store: Path, history: History) -> Path:
    # Samples alone say nothing of a cluster's history, except in warnings.
    if not (history.jobs.height or history.outages.height or history.cluster or history.covers):
        return store
    folder = destination(store, history)
    return store if folder == store else opened_cluster(store, cluster_of(folder))


def _chosen(inputs: Inputs, history: History) -> History:
    where = full_filter(inputs, history)
    if history.jobs.height and not is_dated(history.jobs):
        raise InputError(f"without submit or start times, runs cannot be told apart in a store. See: {SAVE_COMMAND}")
    if where.names and not history.jobs.filter(in_period(where)).select(owned_by(where).fill_null(False).all()).item():
        text = (
            "Only some jobs were imported, so what other jobs held of the same nodes counts as idle. "
            "Import all of them, and choose among them in the report."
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
        flags = listed([f"--{name}" for name in where.names])
        raise InputError(f"{flags} can only choose jobs, not samples. Import the samples without.")
    if twins := len(shifted_twins(history.jobs)):
        raise InputError(f"{SHIFTED.format(runs=counted(twins, 'run'))} Nothing was imported.")
    return history


def _nothing_measured(history: History, measured: AddedSamples, where: Filter) -> str:
    if measured.other_nodes:
        return (
            f"no samples are of the nodes that --node names. The source has {listed(sorted(measured.other_nodes)[:5])}."
        )
    causes = [notice.text for notice in history.notices if notice.level == "warning"]
    advice = " ".join(causes) or (
        "Check --since and --until." if where.since or where.until else "Every value is null."
    )
    return f"there is no reading to store in {', '.join(history.sources)}. {advice}"


def _samples_left_behind(sources: tuple[Source, ...]) -> list[Notice]:
    text = "Only this store's job history was imported. To bring its samples along, copy its folder nodes."
    return [Notice("warning", text, source=str(source)) for source in sources if Path(source, "nodes").is_dir()]
