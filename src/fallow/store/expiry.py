"""Removing a node's old raw samples. Summaries, the timeline and imported samples stay."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fallow.model.samples.retention import Keeping
from fallow.store.measurements import DAILY, RAW, node_folder

_OWN = "*.monitor.*.parquet"


def expire(store: Path, node: str, keeping: Keeping, *, now: datetime) -> None:
    folder = node_folder(store, node)
    oldest = (now - timedelta(seconds=min(keeping.raw_s, now.timestamp()))).astimezone(UTC)
    days = sorted((day for name in RAW for day in (folder / name).glob("????-??-??")), key=lambda day: day.name)
    for day in days:
        if day.name <= f"{oldest:%Y-%m-%d}":
            for path in day.glob(_OWN):
                if _last_time(path) < f"{oldest:%Y-%m-%d %H%M%S}":
                    path.unlink(missing_ok=True)
    if keeping.raw_mib is not None:
        room = keeping.raw_mib * 2**20
        for path in sorted((path for day in days for path in day.glob(_OWN)), key=_last_time, reverse=True):
            if (room := room - path.stat().st_size) < 0:
                path.unlink(missing_ok=True)
    _tidy([*days[-2 * len(RAW) :], *(folder / name for name in DAILY)], days)


def _last_time(path: Path) -> str:
    return f"{path.parent.name} {path.name[7:13]}"


def _tidy(written: list[Path], days: list[Path]) -> None:
    """Removes what killed writers left, and empty days. The caller has the node's lock."""
    for folder in written:
        for path in folder.glob(".*.monitor.*.partial"):
            path.unlink(missing_ok=True)
    for day in days:
        with suppress(OSError):
            day.rmdir()
