"""The run-time table that the submit module reads. docs/formats.md describes it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from fallow.model.jobs.table import RAN, STOPPED, UNFINISHED
from fallow.replay.prediction import table_at
from fallow.replay.sharing.needs import known_at

MARK, FORMAT_VERSION = "fallow-table", 1
FILE_NAME = "fallow-table.tsv"
_NEEDS_LEVEL = "9"


@dataclass(frozen=True)
class Table:
    """`as_of` is in Unix seconds: the jobs that had ended by then are in it."""

    text: str
    rows: int
    as_of: int | None


def make_table(jobs: pl.DataFrame, *, now: int) -> Table:
    """Make the table as of `now`, or of the log's last job end if that is earlier."""
    last = jobs.filter(RAN, ~UNFINISHED).select(pl.coalesce(pl.col("end").dt.epoch("s"), STOPPED).max()).item()
    as_of = None if last is None else min(now, last)
    rows, checksum = [], 0
    for level, names, value, pull in () if as_of is None else _rows(jobs, as_of):
        key = "\t".join([level, *map(_encoded, names)])
        rows.append(f"{key}\t{value:.4f}\t{pull:.4f}\n")
        # Simple enough for Lua 5.1, which has no operations on bits.
        checksum = (checksum * 31 + round(value * 10_000) + 7 * round(pull * 10_000) + len(key)) % (2**31 - 1)
    body = "".join(rows)
    # The 0 stops a module that can set TimeMin from doing so.
    header = f"{MARK}\t{FORMAT_VERSION}\t{as_of or now}\t0\t{checksum}\n"
    return Table(f"{header}{body}end\t{len(rows)}\n", len(rows), as_of)


def _rows(jobs: pl.DataFrame, as_of: int) -> Iterator[tuple[str, tuple[str, ...], float, float]]:
    yield from table_at(jobs, as_of)
    if "need_mib" in jobs.columns:
        yield from ((_NEEDS_LEVEL, *row) for row in known_at(jobs, as_of))


def _encoded(text: str) -> str:
    return re.sub(rb"[^A-Za-z0-9#._-]", lambda byte: b"%%%02X" % byte[0][0], text.encode()).decode()
