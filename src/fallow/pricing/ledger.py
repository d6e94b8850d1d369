"""The dated record of rates and of what came of them. docs/formats.md describes it."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import polars as pl

from fallow.analysis.cluster.pools import CPU_POOL, PoolUse
from fallow.model.errors import InputError
from fallow.model.input_guards import Versioned, decode_json
from fallow.model.jobs.table import TIME
from fallow.pricing.steering import Period
from fallow.system.files import check_writable, replacing
from fallow.system.text import as_text

FORMAT_VERSION = 1
_Moment = Annotated[datetime, msgspec.Meta(tz=True)]
_Rates = dict[str, Annotated[float, msgspec.Meta(gt=0, le=1e12)]]


class PoolRecord(msgspec.Struct, frozen=True):
    """A pool's use in one period. `gpu_type` is null for the CPU pool."""

    gpu_type: str | None
    capacity: int
    jobs: int
    duty_pct: float
    offered_pct: float
    queue_pct: float
    mean_wait_s: float | None

    @staticmethod
    def of(pool: PoolUse) -> "PoolRecord":
        figures = pool.capacity, pool.jobs, pool.duty_pct, pool.offered_pct, pool.queue_pct, pool.mean_wait_s
        return PoolRecord(None if pool.name == CPU_POOL else pool.name, *figures)

    @property
    def use(self) -> PoolUse:
        figures = self.capacity, self.jobs, self.duty_pct, self.offered_pct, self.queue_pct, self.mean_wait_s
        return PoolUse(CPU_POOL if self.gpu_type is None else self.gpu_type, *figures)


class Entry(msgspec.Struct, frozen=True):
    """`rates` were in force, and `proposed` were advised for the next period."""

    since: _Moment
    until: _Moment
    rates: _Rates
    proposed: _Rates
    pools: tuple[PoolRecord, ...]

    @property
    def period(self) -> Period:
        return Period(
            self.rates, tuple(pool.use for pool in self.pools), max(1, (self.until - self.since).total_seconds())
        )


class _Ledger(Versioned):
    periods: list[Entry]


def read_ledger(path: Path) -> list[Entry]:
    """The ledger's entries, oldest first. Empty if there is no such file yet."""
    check_writable(path)
    try:
        text = as_text(path.read_bytes()) if path.exists() else ""
        if not text.strip():
            return []
        if (version := decode_json(text, Versioned).format_version) > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, from a newer Fallow. Upgrade Fallow.")
        return sorted(decode_json(text, _Ledger).periods, key=lambda entry: entry.since)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a ledger of rates ({error}). It is left as it is.") from error


def before(entries: Sequence[Entry], since: datetime, path: Path) -> list[Entry]:
    """The entries before a new period from `since`. The last one is dropped if it also begins at `since`."""
    earlier = list(entries[:-1] if entries and entries[-1].since == since else entries)
    if earlier and earlier[-1].until > since:
        raise InputError(
            f"{path} already covers the time up to {entries[-1].until:%Y-%m-%d %H:%M} UTC, and a period is "
            "recorded once. Leave --since out to go on from there, or --ledger to look back."
        )
    return earlier


def history_rows(entries: Sequence[Entry]) -> pl.DataFrame | None:
    rows = [
        (entry.since, entry.until, pool.name, entry.rates.get(pool.name), pool.duty_pct, pool.mean_wait_s)
        for entry in entries
        for pool in entry.period.pools
    ]
    figures = dict.fromkeys(("su_per_gpu_hour", "duty_pct", "mean_wait_s"), pl.Float64())
    return (
        pl.DataFrame(rows, {"since": TIME, "until": TIME, "side": pl.String(), **figures}, orient="row")
        if rows
        else None
    )


def write_ledger(path: Path, entries: Sequence[Entry]) -> None:
    with replacing(path) as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(_Ledger(FORMAT_VERSION, list(entries)))) + b"\n")
