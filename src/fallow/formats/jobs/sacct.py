"""sacct's text output, delimited or of fixed width. CSV and other tables of text are read in the same way."""

import re

import polars as pl

from fallow.formats.base import Format
from fallow.formats.cluster.outages import event_dialect, is_event_list, read_outages
from fallow.formats.jobs.fields import KNOWN_NAMES, Dialect, plain
from fallow.formats.jobs.normalise import as_history, job_rows, normalise
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.jobs.tables import job_dialect
from fallow.formats.text.delimited import split_delimited, split_unquoted
from fallow.formats.text.files import Content
from fallow.formats.text.fixed_width import split_fixed
from fallow.formats.text.header import Shape, find_shape
from fallow.formats.text.slicing import can_be_sliced, slices
from fallow.model.jobs.compact import compacted, restacked
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.model.progress import as_part_of

_COLOUR_CODE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


def read_text_table(data: Content, source: str, options: ReadOptions) -> History:
    rejected_rows = RejectedRows(source)
    if data.find(b"\x1b[", 0, 4096) >= 0:
        data = _COLOUR_CODE.sub(b"", data)
    shape = find_shape(data, options, rejected_rows)
    if is_event_list(shape.names):
        dialect = event_dialect(shape.names, rejected_rows)
        return read_outages(_split(data, shape, dialect, rejected_rows), rejected_rows, options)
    dialect = job_dialect(shape.names, rejected_rows, options)
    if not can_be_sliced(data, shape, dialect):
        return normalise(_split(data, shape, dialect, rejected_rows), dialect, rejected_rows, options)
    parts = []
    for span, own in slices(data, shape, dialect):
        with as_part_of(f"Reading {source}", span[0] / len(data), span[1] / len(data)):
            table = split_unquoted(data, span, own, dialect, rejected_rows)
            table = _without_filler(table, own, dialect, rejected_rows)
            parts.append(compacted(job_rows(table, dialect, rejected_rows, options)))
    return as_history(restacked(parts), dialect.traits, rejected_rows)


def _split(data: Content, shape: Shape, dialect: Dialect, rejected_rows: RejectedRows) -> pl.DataFrame:
    start = shape.body_offset(data)
    table = (split_delimited if shape.delimiter else split_fixed)(data, start, shape, dialect, rejected_rows)
    return _without_filler(table, shape, dialect, rejected_rows)


def _without_filler(table: pl.DataFrame, shape: Shape, dialect: Dialect, rejected_rows: RejectedRows) -> pl.DataFrame:
    """Drop empty rows, and header lines that repeat because files were concatenated."""
    name = next(name for name, at in dialect.positions.items() if name not in ("name", "user") and shape.names[at])
    is_suspect = ~((table[name] >= "0") & (table[name] < ":")).fill_null(False)
    if not is_suspect.any():
        return table
    suspect = table.filter(is_suspect)
    empty = pl.all_horizontal(pl.col(list(dialect.positions)).str.strip_chars(" \t-").fill_null("") == "")
    cells = {name: pl.col(name).str.to_lowercase().str.replace_all(r"[\W_]", "") for name in dialect.positions}
    names = {name: pl.lit(plain(shape.names[at])) for name, at in dialect.positions.items() if shape.names[at]}
    # Fixed-width output cuts its header's names.
    repeats = pl.all_horizontal(names[name].str.starts_with(cells[name]) for name in names).fill_null(False)
    is_header = pl.all_horizontal(cells[name].is_in(KNOWN_NAMES) for name in names).fill_null(False)
    if len(changed := suspect.filter(is_header & ~repeats)["line"]):
        raise rejected_rows.error("here the header changes. Give each part as a file of its own.", changed[0])
    filler = suspect.filter(empty | repeats)["line"]
    return table.filter(~pl.col("line").is_in(filler.implode())) if len(filler) else table


# Tried last, and takes any text: its errors say best what a file lacks to be a job log.
FORMAT = Format(1000, lambda _: True, lambda file: read_text_table(file.lines, file.name, file.options))
