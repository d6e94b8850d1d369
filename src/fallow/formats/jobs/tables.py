"""What the readers of tables share: telling which columns hold a job's fields, and reading typed columns."""

import polars as pl

from fallow.formats.jobs.fields import TIME_FIELDS, Dialect, choose_dialect
from fallow.formats.jobs.normalise import normalise
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.slurm.sacct import SAVE_COMMAND


def read_frame(frame: pl.DataFrame, rejected_rows: RejectedRows, options: ReadOptions) -> History:
    dialect = job_dialect(tuple(frame.columns), rejected_rows, options)
    fields = {name: _as_text(frame.to_series(at), name, rejected_rows) for name, at in dialect.positions.items()}
    table = pl.DataFrame(fields).with_columns(line=pl.int_range(1, frame.height + 1))
    return normalise(table, dialect, rejected_rows, options)


def job_dialect(names: tuple[str, ...], rejected_rows: RejectedRows, options: ReadOptions) -> Dialect:
    dialect = choose_dialect(names, options.mapping, rejected_rows.source)
    found = dialect.positions.keys()
    has_times = found & {"run_s", "run_min", "run_h", *TIME_FIELDS}
    if not (has_times or ("state" in found and found & {"job_id", "job_id_raw"})):
        raise rejected_rows.error(
            f"it has no column of job times; its columns are {', '.join(names[:30])}. "
            "If it is a job log, say which is which, as in --map submit=COLUMN --map start=COLUMN --map end=COLUMN. "
            f"Or save one with: {SAVE_COMMAND}"
        )
    return dialect


def _as_text(column: pl.Series, name: str, rejected_rows: RejectedRows) -> pl.Series:
    """Converts a typed column to text, so that one set of parsing rules serves all formats."""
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
        problem = f"the column {column.name!r} holds {dtype}, which cannot be read as {name}."
        raise rejected_rows.error(problem) from error
