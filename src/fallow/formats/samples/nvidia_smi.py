"""Logs of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from dataclasses import replace

import polars as pl

from fallow.formats.base import SNIFFED_BYTES, File, Format
from fallow.formats.jobs.fields import Dialect, plain
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.samples.gpu_log import ADVICE, as_history
from fallow.formats.text.delimited import split_delimited
from fallow.formats.text.files import Content, decode
from fallow.formats.text.header import Shape, find_shape
from fallow.formats.text.times import read_instants
from fallow.formats.text.values import Cells, parse_number
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.model.samples.devices import METRICS

# Each field's column names, best first. utilization.memory is left out: it is time with any access, not bandwidth.
_COLUMNS = {
    "time": "timestamp",
    "uuid": "uuid gpu_uuid",
    "bus": "pci.bus_id gpu_bus_id",
    "index": "index",
    "model": "name gpu_name",
    "node": "hostname",
    "busy_pct": "utilization.gpu",
    "memory_used_mib": "memory.used",
    "memory_total_mib": "memory.total",
    "power_w": "power.draw.instant power.draw power.draw.average",
}
_KNOWN = frozenset(plain(n + unit) for names in _COLUMNS.values() for n in names.split() for unit in ("", "mib", "w"))
_SIGNATURE = re.compile(r"(?i)\b(utilization[._]gpu|memory[._]used|power[._]draw)\b")
_NEEDS = f"an nvidia-smi log needs a timestamp and something measured. {ADVICE}"
_UNITS = {"_pct": "%", "_mib": "MiB", "_w": "W"}


def _is_gpu_log(file: File) -> bool:
    header = ",".join(file.options.columns) or _first_lines(file.lines[:SNIFFED_BYTES])
    return any("." in found[0] for found in _SIGNATURE.finditer(header))


def _first_lines(head: bytes) -> str:
    """The first lines of the file, without sacct rows, whose job names could look like a header."""
    return "\n".join(line for line in decode(head).split("\n")[:20] if line.count("|") < 3 or "timestamp" in line)


def _read_gpu_log(file: File) -> History:
    options = file.options
    if "timestamp" not in (",".join(options.columns) or _first_lines(file.lines[:SNIFFED_BYTES])).lower():
        raise InputError(f"{file.name}: {_NEEDS}")
    cells = _cells(file.lines, RejectedRows(file.name), options)
    rows = cells.table.select(
        **{name: cells.convert(name, _text, pl.String(), "text") for name in ("uuid", "bus", "model", "node")},
        index=cells.counts("index"),
        **{name: _numbers(cells, name) for name in (*METRICS[-3:], "memory_total_mib")},
        time=read_instants(cells, "time", options),
    )
    return as_history(rows, cells, "nvidia-smi")


def _cells(data: Content, rejected_rows: RejectedRows, options: ReadOptions) -> Cells:
    shape = find_shape(data, options, rejected_rows, _KNOWN)
    shape = replace(shape, delimiter=(shape.delimiter or ",").strip(" ") or ",")
    names = [plain(name.partition("[")[0]) for name in shape.names]
    positions = {
        field: found[0]
        for field, spellings in _COLUMNS.items()
        if (found := [names.index(plain(name)) for name in spellings.split() if plain(name) in names])
    }
    if "time" not in positions or not positions.keys() & METRICS:
        raise rejected_rows.error(_NEEDS)
    table = split_delimited(data, shape.body_offset(data), shape, Dialect(positions), rejected_rows)
    table = table.with_columns(pl.col(pl.String).str.strip_chars())
    blank = pl.all_horizontal(pl.col(list(positions)).fill_null("") == "")
    table = _without_cut_row(table, data, rejected_rows).filter(~blank)
    return Cells(_without_repeated_headers(table, shape, positions, rejected_rows), rejected_rows)


def _without_repeated_headers(
    table: pl.DataFrame, shape: Shape, positions: dict[str, int], rejected_rows: RejectedRows
) -> pl.DataFrame:
    """Drops the header lines that a restarted nvidia-smi writes again."""
    is_header = pl.any_horizontal(pl.col(list(positions)).str.to_lowercase() == "timestamp").fill_null(False)
    for row in table.filter(is_header).iter_rows(named=True):
        differs = any(plain(row[field] or "") != plain(shape.names[at]) for field, at in positions.items())
        if differs and shape.header_line:
            raise rejected_rows.error("here the header changes. Give each part as a file of its own.", row["line"])
    return table.filter(~is_header)


def _without_cut_row(table: pl.DataFrame, data: Content, rejected_rows: RejectedRows) -> pl.DataFrame:
    """Drops a last row that a kill cut inside a number. Such a number lacks the unit that the row above has."""
    if table.height < 2 or data[-1:] == b"\n":
        return table
    for name in table.columns:
        if name in (*METRICS, "memory_total_mib"):
            above, last = (text or "" for text in table[name].tail(2))
            if above[:1].isdigit() and not above[-1].isdigit() and last[-1:] not in (above[-1], "]"):
                rejected_rows.mention(table["line"][-1], "at the end was cut short")
                return table.head(-1)
    return table


def _text(value: str) -> str | None:
    """The value, or None for nvidia-smi's placeholders: `[N/A]`, `[Not Supported]`, `ERR!`."""
    return None if value.startswith("[") or value == "ERR!" else value


def _numbers(cells: Cells, name: str) -> pl.Series:
    unit = next(unit for suffix, unit in _UNITS.items() if name.endswith(suffix))

    def parse(value: str) -> float | None:
        return parse_number(value.removesuffix(unit).strip()) if _text(value) else None

    return cells.convert(name, parse, pl.Float64(), f"a number of {unit}")


FORMAT = Format(200, _is_gpu_log, _read_gpu_log)
