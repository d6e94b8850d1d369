"""Cutting a long sacct log into slices that are read one after another, so that its text is never all in columns."""

import mmap
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fallow.formats.jobs.fields import Dialect
from fallow.formats.text.files import Content, decode
from fallow.formats.text.header import Shape
from fallow.slurm.ids import JOB_ID

# Some 200,000 jobs: enough for each slice to show the log's units and spellings by itself.
SLICE_BYTES = 1 << 26
_FEWEST_SLICES = 4
# Counting is several times faster in pieces that fit the processor's cache.
_CACHED_BYTES = 1 << 18


def can_be_sliced(data: Content, shape: Shape, dialect: Dialect) -> bool:
    """True for a large, plain sacct log. An export's rows depend on their neighbours, and quoted cells span lines."""
    is_sacct = dialect.from_slurm and not dialect.from_fallow and _id_position(dialect) is not None
    is_plain = shape.delimiter not in (None, ",", ";", "\t") and '"' not in (shape.header_line or "")
    return len(data) >= _FEWEST_SLICES * SLICE_BYTES and is_sacct and is_plain


def slices(data: Content, shape: Shape, dialect: Dialect) -> Iterator[tuple[tuple[int, int], Shape]]:
    """Yields each slice's byte range, which holds only rows, and a shape that gives its first line number."""
    first, line = shape.body_offset(data), shape.first_line
    begin, count = first, (len(data) - first) // SLICE_BYTES
    for nth in range(1, count + 1):
        end = _next_job(data, max(begin, first + (len(data) - first) * nth // count), shape, dialect)
        if end > begin:
            yield (begin, end), replace(shape, first_line=line)
        begin, line = end, line + _lines_between(data, begin, end)
        if isinstance(data, mmap.mmap):
            data.madvise(mmap.MADV_DONTNEED)


def _lines_between(data: Content, begin: int, end: int) -> int:
    pieces = (data[at : min(at + _CACHED_BYTES, end)] for at in range(begin, end, _CACHED_BYTES))
    return sum(int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n"))) for piece in pieces)


def _next_job(data: Content, at: int, shape: Shape, dialect: Dialect) -> int:
    """Where the next whole row of a job starts. Steps, and the rest of a broken row, stay with the row above."""
    while at := data.find(b"\n", at) + 1:
        cells = decode(data[at : data.find(b"\n", at) + 1]).rstrip("\n").split(shape.delimiter)
        if len(cells) == len(shape.names) and re.fullmatch(JOB_ID, cells[_id_position(dialect) or 0]):
            return at
    return len(data)


def _id_position(dialect: Dialect) -> int | None:
    return dialect.positions.get("job_id", dialect.positions.get("job_id_raw"))
