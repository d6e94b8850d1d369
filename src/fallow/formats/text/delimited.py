"""Splitting delimited text into columns."""

import csv
import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.formats.jobs.fields import Dialect
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.jobs.repair import Repairer
from fallow.formats.text.files import Content, decode
from fallow.formats.text.header import SURROUNDINGS, Shape
from fallow.model.progress import report_progress

BLOCK_BYTES = 1 << 22


def split_delimited(
    data: Content, start: int, shape: Shape, dialect: Dialect, rejected_rows: RejectedRows
) -> pl.DataFrame:
    """Splits the rows from byte `start` on into a text column for each of the dialect's fields, plus `line`."""
    delimiter = shape.delimiter or ","
    header_quoted = '"' in (shape.header_line or "")
    # sacct never quotes, so a quote in its output is part of a name.
    may_quote = len(delimiter) == 1 and (header_quoted or delimiter in ",;\t" or not dialect.from_slurm)
    if may_quote and data.find(b'"') >= 0 and re.search(rb'(?m)(?:^|%b) *"' % re.escape(delimiter.encode()), data):
        return _split_quoted(decode(data[start:]), shape, dialect, rejected_rows)
    return split_unquoted(data, (start, len(data)), shape, dialect, rejected_rows)


def _split_quoted(text: str, shape: Shape, dialect: Dialect, rejected_rows: RejectedRows) -> pl.DataFrame:
    csv.field_size_limit(1 << 26)
    delimiter = shape.delimiter or ","
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    positions, width = list(dialect.positions.values()), len(shape.names)
    schema = {"line": pl.Int64(), **dict.fromkeys(dialect.positions, pl.String())}
    parts, rows = [], []
    line = shape.first_line
    try:
        for cells in reader:
            lines = shape.first_line + reader.line_num - line
            # A stray quote would swallow the rows after it into one cell.
            if lines > 1 and any(cell.count(delimiter) >= width - 1 > 1 and "\n" in cell for cell in cells):
                raise rejected_rows.error("a quote opens here and is not closed in its row. Close or remove it.", line)
            if len(cells) >= width and not any(cells[width:]):
                rows.append((line, *(cells[at] or None for at in positions)))
            elif len(cells) == 1 and SURROUNDINGS.match(cells[0]):
                rejected_rows.mention(line, "around the table held no job")
            elif "".join(cells).strip():
                rejected_rows.reject([(line, f"has {len(cells)} fields, not {width}")])
            line += lines
            if len(rows) == 100_000:
                parts.append(pl.DataFrame(rows, schema, orient="row"))
                rows = []
    except csv.Error as error:
        raise rejected_rows.error(f"not valid CSV: {error}.", line) from error
    return pl.concat([*parts, pl.DataFrame(rows, schema, orient="row")])


def split_unquoted(
    data: Content, span: tuple[int, int], shape: Shape, dialect: Dialect, rejected_rows: RejectedRows
) -> pl.DataFrame:
    """Polars splits the lines that have the right number of delimiters. The few others are repaired."""
    delimiter = (shape.delimiter or ",").encode()
    separator = delimiter if len(delimiter) == 1 else _unused_byte(data, span, rejected_rows)
    splitter = _BlockSplitter(data, delimiter, separator, len(shape.names), dialect)
    repairer = Repairer(shape, dialect, rejected_rows)
    parts = []
    line = shape.first_line
    blocks = list(_blocks(data, *span))
    # Two at a time: while Polars splits one block, NumPy counts in the next.
    with ThreadPoolExecutor(2) as pool:
        for done, (part, irregular) in enumerate(pool.map(splitter.split, blocks)):
            report_progress(f"Reading {rejected_rows.source}", done / len(blocks))
            parts.append(part.with_columns(pl.col("line") + line))
            for at, text in irregular:
                repairer.add(line + at, text)
            line += part.height + len(irregular)
    schema = {**dict.fromkeys(dialect.positions, pl.String()), "line": pl.Int64()}
    return repairer.complete(pl.concat(parts, rechunk=False) if parts else pl.DataFrame(schema=schema))


@dataclass(frozen=True)
class _BlockSplitter:
    """Splits blocks of lines. Polars takes only a one-byte delimiter, so `separator` replaces a longer one."""

    data: Content
    delimiter: bytes
    separator: bytes
    columns: int
    dialect: Dialect

    def split(self, span: tuple[int, int]) -> tuple[pl.DataFrame, list[tuple[int, str]]]:
        """The block's regular rows, and its other lines. Both are numbered from 0."""
        block = self.data[span[0] : span[1]]
        if self.separator != self.delimiter:
            block = block.replace(self.delimiter, self.separator)
        starts, counts = _count_by_line(block, self.separator)
        regular = counts == self.columns - 1
        pieces: list[bytes | memoryview] = [self.separator.join(b"c%d" % at for at in range(self.columns)) + b"\n"]
        irregular = []
        taken = 0
        for at in np.flatnonzero(~regular).tolist():
            pieces.append(memoryview(block)[taken : starts[at]])
            taken = starts[at + 1]
            text = block[starts[at] : taken].removesuffix(b"\n").replace(self.separator, self.delimiter)
            irregular.append((at, decode(text)))
        wanted = {name: pl.col(f"c{at}") for name, at in self.dialect.positions.items()}
        rows = _read_block(b"".join([*pieces, memoryview(block)[taken:]]), self.separator, wanted)
        return rows.with_columns(line=np.flatnonzero(regular)), irregular


def _read_block(block: bytes, separator: bytes, wanted: dict[str, pl.Expr]) -> pl.DataFrame:
    def split(text: bytes) -> pl.DataFrame:
        rows = pl.scan_csv(text, separator=separator.decode(), quote_char=None, infer_schema=False)
        return rows.select(**wanted).collect().rechunk()

    try:
        return split(block)
    except pl.exceptions.ComputeError:
        return split(decode(block).encode())


def _blocks(data: Content, begin: int, stop: int) -> Iterator[tuple[int, int]]:
    """Ranges of about BLOCK_BYTES that end where lines do."""
    while begin < stop:
        end = data.find(b"\n", begin + BLOCK_BYTES, stop) + 1 or stop
        yield begin, end
        begin = end


def _count_by_line(block: bytes, separator: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The offsets at which lines start, followed by the block's length; and each line's count of separators."""
    codes = np.frombuffer(block, np.uint8)
    starts = np.concatenate(([0], np.flatnonzero(codes[:-1] == ord("\n")) + 1, [len(codes)]))
    # Summing in a narrow type is several times faster, and is safe if no line is longer than that type counts.
    counter = np.uint16 if np.diff(starts).max() < 2**16 else np.int64
    return starts, np.add.reduceat((codes == separator[0]).view(np.uint8), starts[:-1], dtype=counter)


def _unused_byte(data: Content, span: tuple[int, int], rejected_rows: RejectedRows) -> bytes:
    for code in (*range(31, 13, -1), *range(8, 0, -1)):
        if data.find(bytes([code]), *span) < 0:
            return bytes([code])
    raise rejected_rows.error("it holds binary data, not a text table.")
