"""Job history in one folder of a store: adding to it and reading it back."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path

import polars as pl
from msgspec import structs

from fallow.model.errors import InputError
from fallow.model.jobs.compact import restacked
from fallow.model.jobs.coverage import without
from fallow.model.jobs.history import SHIFTED, History, merge_outages
from fallow.model.jobs.runs import TWIN_COLUMNS, merge_runs, shifted_twins
from fallow.model.jobs.table import OUTAGE_SCHEMA, SCHEMA, by_submission
from fallow.model.progress import report_progress
from fallow.model.units import counted
from fallow.store.damage import DamagedError
from fallow.store.folder import check_store, write_if_changed
from fallow.store.imports import Entry, read_entries, record_import
from fallow.store.job_files import (
    MONTH,
    OUTAGES,
    UNDATED,
    encoded_month,
    month_file,
    month_span,
    month_to_rewrite,
    read_or_skip,
    stored_months,
    write_month,
)
from fallow.store.parquet import encoded, read_to_rewrite, read_wanted
from fallow.store.site import add_site, add_snapshots, changes_site, read_site, site_change
from fallow.store.undo import Undo


@dataclass(frozen=True)
class Added:
    """Counts of runs after an import. `updated` counts stored runs that a later or fuller record replaced."""

    new: int
    updated: int


def read_store(folder: Path, wanted: pl.Expr | None = None) -> History:
    """The history, with at least the `wanted` jobs, such as `in_period(where) & owned_by(where)`. The default is all.

    Files are read in the reverse of an import's order, so an import that runs meanwhile cannot make the store seem to
    cover a period whose jobs were not read.
    """
    check_store(folder)
    site = read_site(folder)
    outages = read_or_skip(folder / OUTAGES, OUTAGE_SCHEMA)
    undated = read_or_skip(month_file(folder, UNDATED), SCHEMA)
    has_undated = undated is not None and undated.height
    files = {month: month_file(folder, month) for month in sorted(stored_months(folder) - {UNDATED})}
    # An undated record may belong to a run in any month, so a store that has one is read whole.
    months = _read_months(files, None if has_undated else wanted)
    for lost in (month_span(month) for month, jobs in months.items() if jobs is None):
        site = replace(site, covers=without(site.covers, lost), estimated_covers=without(site.estimated_covers, lost))
    jobs = restacked([History().jobs, *(part for part in (*months.values(), undated) if part is not None)])
    # An import that stopped between two files can leave a run both undated and in its month.
    jobs = merge_runs(jobs) if has_undated else jobs
    outages = site.outages if outages is None else outages
    return replace(site, jobs=jobs, outages=outages, sources=(str(folder),), stores=(folder.resolve(),))


def _read_months(files: dict[str, Path], wanted: pl.Expr | None) -> dict[str, pl.DataFrame | None]:
    if wanted is not None:
        # If a file cannot be decoded, reading each one whole shows which.
        with suppress(DamagedError):
            found = read_wanted(files.values(), SCHEMA, wanted)
            return {month: found.get(path) for month, path in files.items()}
    return {month: read_or_skip(path, SCHEMA) for month, path in files.items()}


def add_history(folder: Path, history: History, entry: Entry) -> Added:
    """The caller has the store's lock. Each file is replaced whole, so an interrupted import can be run again."""
    months = stored_months(folder)
    changes = [_Change.of(folder, own, jobs) for own, jobs in _by_month(history.jobs, months)]
    if changes:
        before, after = (pl.concat(getattr(change, side) for change in changes) for side in ("stored", "merged"))
        if (twins := len(shifted_twins(after)) - len(shifted_twins(before))) > 0:
            raise InputError(f"{SHIFTED.format(runs=counted(twins, 'run'))} Nothing was imported.")
    new = max(0, sum(change.merged.height - change.stored.height for change in changes))
    added = Added(new, sum(change.runs for change in changes) - new)
    stored = read_to_rewrite(folder / OUTAGES, OUTAGE_SCHEMA) if history.outages.height else history.outages
    outages = merge_outages(pl.concat([stored, history.outages]))
    undo = {"jobs": Undo.joined("jobs", [change.undo for change in changes])}
    undo["outages"] = Undo.of("outages", stored, history.outages, outages)
    site, entries, fingerprint = site_change(folder, history), read_entries(folder), _fingerprint(history)
    # A snapshot from before the first recorded import is never taken back.
    recorded = {name for other in entries for name in other.snapshots}
    added_snapshots = [name for name in history.snapshots if not (folder / "slurm" / name).exists()]
    snapshots = [name for name in history.snapshots if name in added_snapshots or name in recorded]
    # Even if it changes nothing, what it read must outlast the removal of an earlier import.
    has_rows = history.jobs.height or history.outages.height
    is_other = has_rows and entries and all(fingerprint != other.fingerprint for other in entries)
    if is_other or added_snapshots or changes_site(folder, site) or any(part.changes for part in undo.values()):
        # First, so that even an interrupted import can be taken back.
        done = structs.replace(entry, fingerprint=fingerprint, **asdict(added), site=site, snapshots=snapshots)
        record_import(folder, done, undo)
    # Before any job, so that a kill cannot hide that they are anonymised.
    add_snapshots(folder, history)
    # Sorted, the undated file comes last: a run that moves out of it is in its month by then.
    for month, content in sorted(file for change in changes for file in change.files.items()):
        write_month(folder, month, content)
    if undo["outages"].changes:
        write_if_changed(folder / OUTAGES, encoded(outages))
    # Last, so that the store never claims to cover a period whose jobs it lacks.
    add_site(folder, site)
    return added


def _fingerprint(history: History) -> str:
    rows = [table.hash_rows().sum() for table in (history.jobs, history.outages)]
    return sha256(repr((rows, sorted(history.snapshots), history.cluster)).encode()).hexdigest()[:16]


def _by_month(jobs: pl.DataFrame, stored: set[str]) -> Iterator[tuple[set[str], pl.DataFrame]]:
    """Yields the jobs in batches, each with the stored months that may hold the same runs."""
    month_of_job = jobs.select(MONTH).to_series()
    months = sorted(month_of_job.unique())
    # A record without a submit time may match one in any month.
    if months and UNDATED in {*months, *stored}:
        yield stored, jobs
        return
    for nth, month in enumerate(months):
        report_progress("Writing the store", nth / len(months))
        yield stored & {month}, jobs.filter(month_of_job == month)


@dataclass(frozen=True)
class _Change:
    """The planned effect of one batch: how many `runs` change, and each month's new file, empty to delete it."""

    stored: pl.DataFrame
    merged: pl.DataFrame
    runs: int
    files: dict[str, bytes]
    undo: Undo

    @staticmethod
    def of(folder: Path, months: set[str], jobs: pl.DataFrame) -> "_Change":
        files = {month: month_to_rewrite(folder, month) for month in sorted(months)}
        stored = pl.concat([History().jobs, *files.values()])
        merged = by_submission(merge_runs(pl.concat([stored, jobs])))
        parts = merged.with_columns(month=MONTH).partition_by("month", as_dict=True, include_key=False)
        contents = {month: b"" for month, old in files.items() if old.height and (month,) not in parts}
        for (month,), part in parts.items():
            if month not in files or not files[month].equals(part):
                contents[month] = encoded_month(part)
        undo = Undo.of("jobs", stored, jobs, merged)
        return _Change(stored.select(TWIN_COLUMNS), merged.select(TWIN_COLUMNS), undo.changed_rows, contents, undo)
