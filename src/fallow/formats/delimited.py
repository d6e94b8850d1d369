"""Splitting delimited text into columns."""

import csv
import io
import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from fallow.formats.fields import Dialect
from fallow.formats.files import decode
from fallow.formats.header import SURROUNDINGS, Shape
from fallow.formats.ledger import Ledger
from fallow.formats.repair import Repairer
from fallow.model.progress import report_progress

BLOCK_BYTES = 1 << 24
_COUNTING_BYTES = 1 << 19


def split_delimited(data: bytes, start: int, shape: Shape, dialect: Dialect, ledger: Ledger) -> pl.DataFrame:
    """The dialect's fields as text, and `line`, for the rows from byte `start` on."""
    delimiter = shape.delimiter or ","
    header_quoted = '"' in (shape.header_line or "")
    # sacct never quotes, so a quote in its output is part of a name.
    may_quote = len(delimiter) == 1 and (header_quoted or delimiter in ",;\t" or not dialect.from_slurm)
    if may_quote and b'"' in data and re.search(rb'(?m)(?:^|%b) *"' % re.escape(delimiter.encode()), data):
        return _split_quoted(decode(data[start:]), shape, dialect, ledger)
    return _split_unquoted(data, start, shape, dialect, ledger)


def _split_quoted(text: str, shape: Shape, dialect: Dialect, ledger: Ledger) -> pl.DataFrame:
    csv.field_size_limit(1 << 26)
    reader = csv.reader(io.StringIO(text), delimiter=shape.delimiter or ",", skipinitialspace=True)
    positions, width = list(dialect.positions.values()), len(shape.names)
    schema = {"line": pl.Int64(), **dict.fromkeys(dialect.positions, pl.String())}
    parts, rows = [], []
    line = shape.first_line
    try:
        for cells in reader:
            lines = shape.first_line + reader.line_num - line
            # A stray quote would swallow the rows after it into one cell.
            if lines > 1 and any(
                cell.count(shape.delimiter or ",") >= width - 1 > 1 and "\n" in cell for cell in cells
            ):
                raise ledger.error("a quote opens here and is not closed in its row. Close or remove it.", line)
            if len(cells) >= width and not any(cells[width:]):
                rows.append((line, *(cells[at] or None for at in positions)))
            elif len(cells) == 1 and SURROUNDINGS.match(cells[0]):
                ledger.mention(line, "around the table held no job")
            elif "".join(cells).strip():
                ledger.reject([(line, f"has {len(cells)} fields, not {width}")])
            line += lines
            if len(rows) == 100_000:
                parts.append(pl.DataFrame(rows, schema, orient="row"))
                rows = []
    except csv.Error as error:
        raise ledger.error(f"not valid CSV: {error}.", line) from error
    return pl.concat([*parts, pl.DataFrame(rows, schema, orient="row")])


def _split_unquoted(data: bytes, start: int, shape: Shape, dialect: Dialect, ledger: Ledger) -> pl.DataFrame:
    """Polars splits the lines that have the right number of delimiters. The few others are repaired."""
    delimiter = (shape.delimiter or ",").encode()
    separator = delimiter if len(delimiter) == 1 else _unused_byte(data, ledger)
    header = separator.join(b"c%d" % at for at in range(len(shape.names))) + b"\n"
    wanted = {name: pl.col(f"c{at}") for name, at in dialect.positions.items()}
    repairer = Repairer(shape, dialect, ledger)
    parts = []
    line = shape.first_line
    for begin, end in _blocks(data, start, BLOCK_BYTES):
        report_progress(f"Reading {ledger.source}", begin / len(data))
        block = b"".join((header, memoryview(data)[begin:end], b"" if data.endswith(b"\n", 0, end) else b"\n"))
        if separator != delimiter:
            block = block.replace(delimiter, separator)
        line_ends, counts = _count_by_line(block, separator)
        regular = counts[1:] == len(shape.names) - 1
        for at in np.flatnonzero(~regular).tolist():
            repairer.add(line + at, decode(block[line_ends[at] + 1 : line_ends[at + 1]].replace(separator, delimiter)))
        part = _read_block(block, separator, wanted)
        part = part.with_columns(line=pl.int_range(line, line + len(regular)))
        parts.append(part if regular.all() else part.filter(regular))
        line += len(regular)
    schema = {**dict.fromkeys(wanted, pl.String()), "line": pl.Int64()}
    return repairer.complete(pl.concat(parts, rechunk=False) if parts else pl.DataFrame(schema=schema))


def _read_block(block: bytes, separator: bytes, wanted: dict[str, pl.Expr]) -> pl.DataFrame:
    def split(text: bytes) -> pl.DataFrame:
        rows = pl.scan_csv(
            text, separator=separator.decode(), quote_char=None, infer_schema=False, truncate_ragged_lines=True
        )
        return rows.select(**wanted).collect()

    try:
        return split(block)
    except pl.exceptions.ComputeError:
        return split(decode(block).encode())


def _blocks(data: bytes, begin: int, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of about `size` bytes that end where lines do."""
    while begin < len(data):
        end = data.find(b"\n", begin + size) + 1 or len(data)
        yield begin, end
        begin = end


def _count_by_line(block: bytes, separator: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where each line ends, and how many separators it has. Small pieces stay in the processor's cache."""
    ends, counts = [], []
    for begin, end in _blocks(block, 0, _COUNTING_BYTES):
        piece = np.frombuffer(block, np.uint8, end - begin, begin)
        breaks = np.flatnonzero(piece == ord("\n"))
        starts = np.concatenate(([0], breaks[:-1] + 1))
        counter = (
            np.uint16 if len(piece) < 2 * _COUNTING_BYTES and np.diff(breaks, prepend=0).max() < 2**16 else np.int64
        )
        ends.append(breaks + begin)
        counts.append(np.add.reduceat((piece == separator[0]).view(np.uint8), starts, dtype=counter))
    return np.concatenate(ends), np.concatenate(counts)


def _unused_byte(data: bytes, ledger: Ledger) -> bytes:
    for code in (*range(31, 13, -1), *range(8, 0, -1)):
        if bytes([code]) not in data:
            return bytes([code])
    raise ledger.error("it holds binary data, not a text table.")
