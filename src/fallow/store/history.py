"""Job history in a store: adding to it and reading it back."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.model.jobs.compact import compacted, stacked
from fallow.model.jobs.coverage import Span, without
from fallow.model.jobs.history import SHIFTED, History, combine
from fallow.model.jobs.runs import TWIN_COLUMNS, merge_runs, shifted_twins
from fallow.model.jobs.table import OUTAGE_SCHEMA, SCHEMA, by_submission
from fallow.model.progress import report_progress
from fallow.model.units import counted
from fallow.store.damage import DamagedError, put_aside, skip
from fallow.store.folder import check_store, locked_store, write_if_changed
from fallow.store.parquet import checked, decoding, encoded, read_table, read_to_rewrite, read_wanted, reading
from fallow.store.site import add_site, keep_aliases_apart, read_site, uncover

_UNDATED, _OUTAGES = "undated", "outages.parquet"
_MONTH_FILE = re.compile(rf"([0-9]{{4}}-(?:0[1-9]|1[0-2])|{_UNDATED})\.parquet")
# A month of jobs is written again with each day's import, so speed counts for more than size.
_LEVEL = 3
_MONTH = pl.col("submit").dt.strftime("%Y-%m").fill_null(_UNDATED)


@dataclass(frozen=True)
class Added:
    """Counts of runs after an import. `updated` counts stored runs that a later or fuller record replaced."""

    new: int
    updated: int
    total: int


def read_store(folder: Path, wanted: pl.Expr | None = None) -> History:
    """The history, with at least the `wanted` jobs, such as `in_period(where) & owned_by(where)`. The default is all.

    Files are read in the reverse of an import's order, so an import that runs meanwhile cannot make the store seem to
    cover a period whose jobs were not read.
    """
    check_store(folder)
    site = read_site(folder)
    outages = _read_or_skip(folder / _OUTAGES, OUTAGE_SCHEMA)
    undated = _read_or_skip(_month_file(folder, _UNDATED), SCHEMA)
    has_undated = undated is not None and undated.height
    files = {month: _month_file(folder, month) for month in sorted(_months(folder) - {_UNDATED})}
    # An undated record may belong to a run in any month, so a store that has one is read whole.
    months = _read_months(files, None if has_undated else wanted)
    for lost in (_span(month) for month, jobs in months.items() if jobs is None):
        site = replace(site, covers=without(site.covers, lost), estimated_covers=without(site.estimated_covers, lost))
    jobs = stacked([History().jobs, *(part for part in (*months.values(), undated) if part is not None)])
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
    return {month: _read_or_skip(path, SCHEMA) for month, path in files.items()}


def add_history(folder: Path, history: History) -> Added:
    """Each file is replaced whole, so an interrupted import leaves a sound store and can be run again."""
    with locked_store(folder):
        if history.jobs.height:
            keep_aliases_apart(folder, history, has_jobs=bool(_months(folder)))
        changes = [_Change.of(folder, months, jobs) for months, jobs in _by_month(history.jobs, _months(folder))]
        if any(change.stored.height for change in changes):
            before, after = (pl.concat(getattr(change, side) for change in changes) for side in ("stored", "merged"))
            if (twins := shifted_twins(after) - shifted_twins(before)) > 0:
                raise InputError(f"{SHIFTED.format(runs=counted(twins, 'run'))} Nothing was imported.")
        # Sorted, the undated file comes last: a run that moves out of it is in its month by then.
        for month, content in sorted(file for change in changes for file in change.files.items()):
            if content:
                write_if_changed(_month_file(folder, month), content)
            else:
                _month_file(folder, month).unlink()
        _add_outages(folder, history.outages)
        # Last, so that the store never claims to cover a period whose jobs it lacks.
        add_site(folder, history)
        new = max(0, sum(change.merged.height - change.stored.height for change in changes))
        total = sum(_count(_month_file(folder, month)) for month in _months(folder))
        return Added(new, sum(change.runs for change in changes) - new, total)


def _by_month(jobs: pl.DataFrame, stored: set[str]) -> Iterator[tuple[set[str], pl.DataFrame]]:
    """Yields the jobs in batches, each with the stored months that may hold the same runs."""
    month_of_job = jobs.select(_MONTH).to_series()
    months = sorted(month_of_job.unique())
    # A record without a submit time may match one in any month.
    if months and _UNDATED in {*months, *stored}:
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

    @staticmethod
    def of(folder: Path, months: set[str], jobs: pl.DataFrame) -> "_Change":
        files = {
            month: read_to_rewrite(_month_file(folder, month), SCHEMA, _put_month_aside) for month in sorted(months)
        }
        stored = pl.concat([History().jobs, *files.values()])
        merged = by_submission(merge_runs(pl.concat([stored, jobs])))
        parts = merged.with_columns(month=_MONTH).partition_by("month", as_dict=True, include_key=False)
        contents = {month: b"" for month, old in files.items() if old.height and (month,) not in parts}
        for (month,), part in parts.items():
            if month not in files or not files[month].equals(part):
                contents[month] = encoded(part, _LEVEL)
        changed = merged.join(stored, on=SCHEMA.names(), how="anti", nulls_equal=True) if stored.height else merged
        return _Change(stored.select(TWIN_COLUMNS), merged.select(TWIN_COLUMNS), changed.height, contents)


def _add_outages(folder: Path, outages: pl.DataFrame) -> None:
    if outages.height:
        stored = read_to_rewrite(folder / _OUTAGES, OUTAGE_SCHEMA)
        write_if_changed(
            folder / _OUTAGES, encoded(combine([History(outages=stored), History(outages=outages)]).outages)
        )


def _months(folder: Path) -> set[str]:
    """The months that have a job file. A copy such as `2026-01 (1).parquet` is ignored, or runs would count twice."""
    with reading():
        names = [path.name for path in (folder / "jobs").iterdir()] if (folder / "jobs").exists() else []
    return {found[1] for name in names if (found := _MONTH_FILE.fullmatch(name))}


def _month_file(folder: Path, month: str) -> Path:
    return folder / "jobs" / f"{month}.parquet"


def _span(month: str) -> Span:
    first = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC)
    return int(first.timestamp()), int((first + timedelta(days=31)).replace(day=1).timestamp())


def _count(path: Path) -> int:
    try:
        with decoding():
            return int(pl.scan_parquet(checked(path)).select(pl.len()).collect().item())
    except DamagedError:
        skip(path)
        return 0


def _read_or_skip(path: Path, schema: pl.Schema) -> pl.DataFrame | None:
    """The file's table. A damaged file is reported, and gives None."""
    try:
        return compacted(read_table(path, schema))
    except (DamagedError, OSError):
        skip(path)
        return None


def _put_month_aside(path: Path) -> None:
    if path.stem != _UNDATED:
        uncover(path.parents[1], _span(path.stem))
    put_aside(path)
