"""Job logs that are tables: sacct's text, CSV and Parquet."""

import io
import re
from dataclasses import replace

import polars as pl

from fallow.formats.delimited import split_delimited, split_unquoted
from fallow.formats.fields import KNOWN_NAMES, TIME_FIELDS, Dialect, choose_dialect, plain
from fallow.formats.files import Content
from fallow.formats.fixed import split_fixed
from fallow.formats.header import Shape, find_shape
from fallow.formats.ledger import Ledger
from fallow.formats.normalise import as_history, job_rows, normalise
from fallow.formats.outages import event_dialect, is_event_list, read_outages
from fallow.formats.slicing import can_be_sliced, slices
from fallow.model.compact import compacted, restacked
from fallow.model.history import History
from fallow.model.limits import check_unpacked
from fallow.model.options import ReadOptions
from fallow.model.progress import as_part_of
from fallow.slurm.sacct import SAVE_COMMAND

# About what a job takes as text.
_ROW_BYTES = 100
_COLOUR_CODE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


def read_text_table(data: Content, source: str, options: ReadOptions) -> History:
    ledger = Ledger(source)
    if data.find(b"\x1b[", 0, 4096) >= 0:
        data = _COLOUR_CODE.sub(b"", data)
    shape = find_shape(data, options, ledger)
    if is_event_list(shape.names):
        dialect = event_dialect(shape.names)
        return read_outages(_split(data, shape, dialect, ledger), ledger, options)
    dialect = _job_dialect(shape.names, ledger, options)
    if not can_be_sliced(data, shape, dialect):
        return normalise(_split(data, shape, dialect, ledger), dialect, ledger, options)
    parts = []
    for span, own in slices(data, shape, dialect):
        with as_part_of(f"Reading {source}", span[0] / len(data), span[1] / len(data)):
            table = _without_filler(split_unquoted(data, span, own, dialect, ledger), own, dialect, ledger)
            parts.append(compacted(job_rows(table, dialect, ledger, options)))
    return replace(as_history(restacked(parts), ledger), traits=dialect.traits)


def _split(data: Content, shape: Shape, dialect: Dialect, ledger: Ledger) -> pl.DataFrame:
    start = shape.body_offset(data)
    table = (split_delimited if shape.delimiter else split_fixed)(data, start, shape, dialect, ledger)
    return _without_filler(table, shape, dialect, ledger)


def read_parquet(data: bytes, source: str, options: ReadOptions) -> History:
    ledger = Ledger(source, place="row")
    try:
        check_unpacked(_ROW_BYTES * pl.scan_parquet(data).select(pl.len()).collect().item(), len(data))
        frame = pl.read_parquet(io.BytesIO(data))
    except OverflowError as error:
        raise ledger.error(f"{error}.") from error
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise ledger.error(f"the Parquet file is damaged ({error}).") from error
    return read_frame(frame, ledger, options)


def read_frame(frame: pl.DataFrame, ledger: Ledger, options: ReadOptions) -> History:
    dialect = _job_dialect(tuple(frame.columns), ledger, options)
    fields = {name: _as_text(frame.to_series(at), name, ledger) for name, at in dialect.positions.items()}
    return normalise(
        pl.DataFrame(fields).with_columns(line=pl.int_range(1, frame.height + 1)), dialect, ledger, options
    )


def _job_dialect(names: tuple[str, ...], ledger: Ledger, options: ReadOptions) -> Dialect:
    dialect = choose_dialect(names, options.mapping, ledger.source)
    found = dialect.positions.keys()
    if not (
        found & {"run_s", "run_min", "run_h", *TIME_FIELDS} or ("state" in found and found & {"job_id", "job_id_raw"})
    ):
        raise ledger.error(
            f"it has no column of job times; its columns are {', '.join(names[:30])}. "
            "If it is a job log, say which is which, as in --map submit=COLUMN --map start=COLUMN --map end=COLUMN. "
            f"Or save one with: {SAVE_COMMAND}"
        )
    return dialect


def _without_filler(table: pl.DataFrame, shape: Shape, dialect: Dialect, ledger: Ledger) -> pl.DataFrame:
    """Drop empty rows, and the header where joined files repeat it."""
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
        raise ledger.error("here the header changes. Give each part as a file of its own.", changed[0])
    filler = suspect.filter(empty | repeats)["line"]
    return table.filter(~pl.col("line").is_in(filler.implode())) if len(filler) else table


def _as_text(column: pl.Series, name: str, ledger: Ledger) -> pl.Series:
    """Typed columns take the path that text takes, so that there is one set of rules."""
    dtype = column.dtype
    if isinstance(dtype, pl.Datetime):
        return column.dt.epoch("s").cast(pl.String) if dtype.time_zone else column.dt.strftime("%Y-%m-%dT%H:%M:%S")
    if isinstance(dtype, pl.Duration):
        return column.dt.total_seconds().cast(pl.String) + "s"
    if dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    try:
        return column.cast(pl.List(pl.String)).list.join(",") if isinstance(dtype, pl.List) else column.cast(pl.String)
    except pl.exceptions.PolarsError as error:
        raise ledger.error(f"the column {column.name!r} holds {dtype}, which cannot be read as {name}.") from error
