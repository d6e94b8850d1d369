"""Results as JSON, CSV or a table for the terminal. Users' text stays text in each."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
import polars as pl
from rich.cells import cell_len, set_cell_size

from fallow.model.jobs.waits import WaitStats
from fallow.model.notices import Notice
from fallow.system.text import printable, printable_csv

_ISO = "%Y-%m-%dT%H:%M:%SZ"
_ISO_MS = "%Y-%m-%dT%H:%M:%S%.3fZ"
_WIDEST_CELL = 40


def as_record(result: object, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """A result as plain data. The fields of `stats` are inlined, and notices become `warnings` and `notes`."""
    assert is_dataclass(result)
    record: dict[str, Any] = {}
    for field in fields(result):
        value = getattr(result, field.name)
        if field.name in without:
            continue
        if field.name == "stats" and isinstance(value, WaitStats):
            record |= as_record(value)
        elif field.name == "notices":
            record |= {f"{level}s": _texts(value, level) for level in ("warning", "note")}
        else:
            record[field.name] = _plain(value)
    return record


def _texts(notices: tuple[Notice, ...], level: str) -> list[str]:
    return [str(notice) for notice in notices if notice.level == level]


def _plain(value: object) -> object:
    if isinstance(value, pl.DataFrame):
        return frame_records(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).strftime(_ISO)
    if hasattr(value, "as_dict"):
        value = value.as_dict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [_plain(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return as_record(value) if is_dataclass(value) else value


def frame_records(frame: pl.DataFrame) -> list[dict[str, Any]]:
    return _with_iso_times(frame).to_dicts()


def record_json(record: Mapping[str, object]) -> str:
    return msgspec.json.format(msgspec.json.encode(record), indent=2).decode() + "\n"


def flattened(records: list[dict[str, Any]]) -> pl.DataFrame:
    """The records as a flat table. Nested objects are left out, and lists are joined into text."""
    flat = [{key: _joined(value) for key, value in row.items() if not isinstance(value, dict)} for row in records]
    return pl.DataFrame(flat, infer_schema_length=None)


def _joined(value: object) -> object:
    return "; ".join(map(str, value)) if isinstance(value, list) else value


def frame_json(frame: pl.DataFrame) -> str:
    """The frame as a JSON list, with one object on each line."""
    lines = _with_iso_times(frame).write_ndjson().rstrip("\n").replace("\n", ",\n")
    return f"[\n{lines}\n]\n" if lines else "[]\n"


def frame_csv(frame: pl.DataFrame) -> str:
    """The frame as CSV. Controls are escaped, and text that looks like a spreadsheet formula gets an apostrophe."""
    frame = _with_iso_times(frame)
    frame = frame.with_columns(
        pl.Series(name, [None if cell is None else str(cell) for cell in frame[name].to_list()], pl.String)
        for name, dtype in frame.schema.items()
        if dtype.is_nested()
    )
    frame = frame.with_columns(pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'$1"))
    return printable_csv(frame.write_csv())


def frame_table(frame: pl.DataFrame, *, right: tuple[str, ...] = ()) -> Iterator[str]:
    """The frame as aligned lines of text. Numbers and the columns named in `right` are right-aligned."""
    columns = []
    for column in _with_iso_times(frame):
        cells = [printable(column.name), *(_cell(value) for value in column.to_list())]
        width = max(map(cell_len, cells))
        if column.dtype.is_numeric() or column.name in right:
            columns.append([" " * (width - cell_len(cell)) + cell for cell in cells])
        elif column.name == frame.columns[-1]:
            columns.append(cells)
        else:
            width = min(width, _WIDEST_CELL)
            columns.append(
                [set_cell_size(c, width) if cell_len(c) <= width else set_cell_size(c, width - 1) + "…" for c in cells]
            )
    return ("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 0.1 or not value else f"{value:.2g}"
    return "-" if value is None else printable(str(value))


def _with_iso_times(frame: pl.DataFrame) -> pl.DataFrame:
    """Turns times into ISO 8601 text and durations into seconds, with milliseconds only in columns that have any."""
    times = frame.select(pl.selectors.datetime())
    spans = frame.select(pl.selectors.duration().dt.total_milliseconds())
    return frame.with_columns(
        *(column.dt.strftime(_ISO_MS if (column.dt.millisecond() != 0).any() else _ISO) for column in times),
        *(ms / 1000 if (ms % 1000 != 0).any() else ms // 1000 for ms in spans),
    )
