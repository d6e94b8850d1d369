"""Job history in a store: adding to it and reading it back."""

import io
from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.history import History, Trait, combine
from fallow.model.jobs import SCHEMA, by_submission, conform
from fallow.model.notices import Notice
from fallow.model.progress import report_progress
from fallow.model.runs import merge_runs
from fallow.store.folder import check_store, locked_store, read_json, write_if_changed, write_json

_UNDATED = "undated"
_MONTH = pl.col("submit").dt.strftime("%Y-%m").fill_null(_UNDATED)


class _Site(msgspec.Struct):
    """What is known besides the jobs. Warnings are kept by source, so that importing a mended file clears its own."""

    cluster: Cluster | None = None
    traits: frozenset[Trait] = frozenset()
    warnings: dict[str, list[Notice]] = {}


@dataclass(frozen=True)
class Added:
    """`updated` counts stored runs that a later or fuller record replaced."""

    new: int
    updated: int
    total: int


def read_store(folder: Path) -> History:
    check_store(folder)
    site = _read_site(folder)
    return History(
        jobs=_read_all_jobs(folder),
        outages=_read_outages(folder),
        cluster=site.cluster,
        traits=site.traits,
        slurm_files={path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("slurm/*.txt"))},
        sources=(str(folder),),
        notices=tuple(warning for warnings in site.warnings.values() for warning in warnings),
    )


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
        _add_site(folder, history)
        _write_months(folder, merged, stored)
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


def _add_site(folder: Path, history: History) -> None:
    site = _read_site(folder)
    warnings = {source: found for source, found in site.warnings.items() if source not in history.sources}
    for notice in history.notices:
        if notice.level == "warning" and notice.source and notice not in warnings.get(notice.source, []):
            warnings.setdefault(notice.source, []).append(notice)
    write_json(folder / "site.json", _Site(history.cluster or site.cluster, site.traits | history.traits, warnings))
    for name, text in history.slurm_files.items():
        write_if_changed(folder / "slurm" / name, text.encode())
    if history.outages.height:
        outages = combine([History(outages=_read_outages(folder)), History(outages=history.outages)]).outages
        _write_parquet(folder / "outages.parquet", outages)


def _job_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("jobs/*.parquet"))


def _read_jobs(paths: list[Path]) -> pl.DataFrame:
    return pl.concat([History().jobs, *(conform(_read_parquet(path)) for path in paths)])


def _read_site(folder: Path) -> _Site:
    path = folder / "site.json"
    return read_json(path, _Site) if path.exists() else _Site()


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
