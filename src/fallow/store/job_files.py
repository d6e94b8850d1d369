"""The files of a store's job table, one for each month of submission."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from fallow.model.jobs.compact import compacted
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.table import SCHEMA
from fallow.store.damage import DamagedError, put_aside, skip
from fallow.store.folder import write_if_changed
from fallow.store.parquet import checked, decoding, encoded, read_table, read_to_rewrite, reading
from fallow.store.site import uncover

UNDATED, OUTAGES = "undated", "outages.parquet"
MONTH = pl.col("submit").dt.strftime("%Y-%m").fill_null(UNDATED)
_MONTH_FILE = re.compile(rf"([0-9]{{4}}-(?:0[1-9]|1[0-2])|{UNDATED})\.parquet")
# A month of jobs is written again with each day's import, so speed counts for more than size.
_LEVEL = 3


def stored_months(folder: Path) -> set[str]:
    """The months that have a job file. A copy such as `2026-01 (1).parquet` is ignored, or runs would count twice."""
    with reading():
        names = [path.name for path in (folder / "jobs").iterdir()] if (folder / "jobs").exists() else []
    return {found[1] for name in names if (found := _MONTH_FILE.fullmatch(name))}


def month_file(folder: Path, month: str) -> Path:
    return folder / "jobs" / f"{month}.parquet"


def month_span(month: str) -> Span:
    first = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC)
    return int(first.timestamp()), int((first + timedelta(days=31)).replace(day=1).timestamp())


def read_or_skip(path: Path, schema: pl.Schema) -> pl.DataFrame | None:
    """The file's table. A damaged file is reported, and gives None."""
    try:
        return compacted(read_table(path, schema))
    except (DamagedError, OSError):
        skip(path)
        return None


def month_to_rewrite(folder: Path, month: str) -> pl.DataFrame:
    return read_to_rewrite(month_file(folder, month), SCHEMA, _put_month_aside)


def encoded_month(jobs: pl.DataFrame) -> bytes:
    return encoded(jobs, _LEVEL) if jobs.height else b""


def write_month(folder: Path, month: str, content: bytes) -> None:
    if content:
        write_if_changed(month_file(folder, month), content)
    else:
        month_file(folder, month).unlink(missing_ok=True)


def count_runs(folder: Path) -> int:
    return sum(_count(month_file(folder, month)) for month in stored_months(folder))


def _count(path: Path) -> int:
    try:
        with decoding():
            return int(pl.scan_parquet(checked(path)).select(pl.len()).collect().item())
    except DamagedError:
        skip(path)
        return 0


def _put_month_aside(path: Path) -> None:
    if path.stem != UNDATED:
        uncover(path.parents[1], month_span(path.stem))
    put_aside(path)
