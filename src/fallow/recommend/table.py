"""The run-time table that the submit module reads. docs/formats.md describes it."""

import re
import zlib
from dataclasses import dataclass

import polars as pl

from fallow.model.jobs import RAN, STOPPED, UNFINISHED
from fallow.replay.prediction import table_at

FORMAT_VERSION = 1
FILE_NAME = "fallow-table.tsv"


@dataclass(frozen=True)
class Table:
    """`as_of` is in Unix seconds: the jobs that had ended by then are in it."""

    text: str
    rows: int
    as_of: int | None


def make_table(jobs: pl.DataFrame, *, now: int, soft_limits: bool) -> Table:
    """A log that ended a while ago gives the table as of its end. `soft_limits` lets the module set TimeMin."""
    last = jobs.filter(RAN, ~UNFINISHED).select(pl.coalesce(pl.col("end").dt.epoch("s"), STOPPED).max()).item()
    as_of = None if last is None else min(now, last)
    rows = [
        "\t".join([level, *map(_encoded, key), f"{value:.4f}", f"{pull:.4f}"]) + "\n"
        for level, key, value, pull in (() if as_of is None else table_at(jobs, as_of))
    ]
    body = "".join(rows)
    header = f"fallow-table\t{FORMAT_VERSION}\t{now}\t{soft_limits:d}\t{zlib.crc32(body.encode()):08x}\n"
    return Table(f"{header}{body}end\t{len(rows)}\n", len(rows), as_of)


def _encoded(text: str) -> str:
    return re.sub(rb"[^A-Za-z0-9#._-]", lambda byte: b"%%%02X" % byte[0][0], text.encode()).decode()
