"""Job history in a store: adding to it and reading it back."""

import io
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from fallow.model.errors import InputError
from fallow.model.history import SHIFTED, History, combine
from fallow.model.jobs import SCHEMA, by_submission, conform
from fallow.model.progress import report_progress
from fallow.model.runs import merge_runs, shifted_twins
from fallow.model.units import counted
from fallow.store.folder import check_store, locked_store, write_if_changed
from fallow.store.site import add_site, read_site

_UNDATED = "undated"
_MONTH = pl.col("submit").dt.strftime("%Y-%m").fill_null(_UNDATED)


@dataclass(frozen=True)
class Added:
    """`updated` counts stored runs that a later or fuller record replaced."""

    new: int
    updated: int
    total: int


def read_store(folder: Path) -> History:
    check_store(folder)
    jobs, outages = _read_all_jobs(folder), _read_outages(folder)
    return replace(read_site(folder), jobs=jobs, outages=outages, sources=(str(folder),), stores=(folder.resolve(),))


def _read_all_jobs(folder: Path) -> pl.DataFrame:
    paths = _job_files(folder)
    jobs = _read_jobs(paths)
    # An import that stopped between two files can leave a run both undated and in its month.
    return merge_runs(jobs) if _UNDATED in {path.stem for path in paths} else jobs


def add_history(folder: Path, history: History) -> Added:
    """Each file is replaced whole, so an interrupted import leaves a sound store and can be run again."""
    with locked_store(folder):
        months = set(history.jobs.select(_MONTH.unique()).to_series())
        paths = _job_files(folder)
        # A record without a submit time may match one in any month.
        if _UNDATED not in months | {path.stem for path in paths}:
            paths = [path for path in paths if path.stem in months]
        stored = _read_jobs(paths)
        merged = by_submission(merge_runs(pl.concat([stored, history.jobs])))
        for path in paths:
            _check_columns(path)
        if stored.height and (twins := shifted_twins(merged) - shifted_twins(stored)) > 0:
            raise InputError(f"{SHIFTED.format(runs=counted(twins, 'run'))} Nothing was imported.")
        _write_months(folder, merged, stored)
        _add_outages(folder, history.outages)
        # Last, so that the store never claims to cover a period whose jobs it lacks.
        add_site(folder, history)
        changed = merged.join(stored, on=SCHEMA.names(), how="anti", nulls_equal=True).height
        new = max(0, merged.height - stored.height)
        total = sum(pl.scan_parquet(path, glob=False).select(pl.len()).collect().item() for path in _job_files(folder))
        return Added(new, changed - new, total)


def _write_months(folder: Path, merged: pl.DataFrame, stored: pl.DataFrame) -> None:
    old, new = (
        jobs.with_columns(month=_MONTH).partition_by("month", as_dict=True, include_key=False)
        for jobs in (stored, merged)
    )
    # Sorted, the undated file comes last: a run that moves out of it is in its month by then.
    months = sorted(old.keys() | new.keys())
    for nth, month in enumerate(months):
        report_progress("Writing the store", nth / len(months))
        path = folder / "jobs" / f"{month[0]}.parquet"
        if month not in new:
            path.unlink()
        elif month not in old or not old[month].equals(new[month]):
            _write_parquet(path, new[month])


def _add_outages(folder: Path, outages: pl.DataFrame) -> None:
    if outages.height:
        merged = combine([History(outages=_read_outages(folder)), History(outages=outages)]).outages
        _write_parquet(folder / "outages.parquet", merged)


def _check_columns(path: Path) -> None:
    """Writing the file again would drop what a newer Fallow added."""
    if unknown := [name for name in pl.read_parquet_schema(path) if name not in SCHEMA]:
        raise InputError(f"{path} has columns from a newer Fallow ({', '.join(unknown)}). Upgrade Fallow to add to it.")


def _job_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("jobs/*.parquet"))


def _read_jobs(paths: list[Path]) -> pl.DataFrame:
    return pl.concat([History().jobs, *(conform(_read_parquet(path)) for path in paths)])


def _read_outages(folder: Path) -> pl.DataFrame:
    path = folder / "outages.parquet"
    return _read_parquet(path) if path.exists() else History().outages


def _read_parquet(path: Path) -> pl.DataFrame:
    try:
        return pl.read_parquet(path, glob=False)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"cannot read {path}: {error}. Restore it, or remove it and import that period again."
        ) from error


def _write_parquet(path: Path, frame: pl.DataFrame) -> None:
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    write_if_changed(path, buffer.getvalue())
