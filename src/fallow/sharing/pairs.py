"""Measured pairs of programs on one GPU, in the CSV that `fallow pack calibrate` writes."""

import csv
import io
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from fallow.model.errors import InputError
from fallow.system.text import as_text

Method = Literal["time-slicing", "mps"]
_Percent = Annotated[float, msgspec.Meta(ge=0, le=100)]
# Light programs vary, so a speed can come out above 1.
_Speed = Annotated[float, msgspec.Meta(gt=0, le=2)]


class Pair(msgspec.Struct, frozen=True, kw_only=True):
    """Busy times are each program's alone, and speeds are relative to running alone."""

    method: Method
    gpu_model: str = ""
    a: str
    b: str
    a_busy_pct: _Percent
    b_busy_pct: _Percent
    a_speed: _Speed
    b_speed: _Speed


@cache
def shipped_pairs() -> tuple[Pair, ...]:
    """Eight workloads, time-sliced on an H100 and under MPS on an H200. All busy times are the H100's."""
    return _parsed(files("fallow.sharing").joinpath("pairs.csv").read_text(), "pairs.csv")


def read_pairs(path: Path) -> tuple[Pair, ...]:
    try:
        return _parsed(as_text(path.read_bytes()), str(path))
    except (OSError, UnicodeError, csv.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not CSV in UTF-8"
        raise InputError(f"cannot read the pairs in {path}: {reason}.") from error


def pairs_csv(pairs: Iterable[Pair]) -> str:
    """The pairs as CSV. An apostrophe goes before a name that a spreadsheet would take for a formula."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(Pair.__struct_fields__)
    for pair in pairs:
        cells = msgspec.structs.astuple(pair)
        writer.writerow(f"'{c}" if isinstance(c, str) and c.startswith(tuple("=+-@")) else c for c in cells)
    return text.getvalue()


def _parsed(text: str, source: str) -> tuple[Pair, ...]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    names, pairs = [name.lower() for name in next(rows, [])], []
    for row in rows:
        try:
            pairs.append(msgspec.convert(dict(zip(names, row, strict=False)), Pair, strict=False))
        except msgspec.ValidationError as error:
            advice = "Use the file as `fallow pack calibrate` writes it."
            raise InputError(f"{source}, line {reader.line_num}: {error}. {advice}") from error
    if not pairs:
        raise InputError(f"{source} holds no pairs. Measure some with `fallow pack calibrate`.")
    return tuple(pairs)
