"""A table of jobs in a Parquet file."""

import io

import polars as pl

from fallow.formats.base import File, Format
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.jobs.tables import read_frame
from fallow.model.input_guards import check_unpacked
from fallow.model.jobs.history import History

# About how many bytes a job's row takes as text.
_ROW_BYTES = 100


def _read_parquet(file: File) -> History:
    data, rejected_rows = file.data[:], RejectedRows(file.name, place="row")
    try:
        check_unpacked(_ROW_BYTES * pl.scan_parquet(data).select(pl.len()).collect().item(), len(data))
        frame = pl.read_parquet(io.BytesIO(data))
    except OverflowError as error:
        raise rejected_rows.error(f"{error}.") from error
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise rejected_rows.error(f"the Parquet file is damaged ({error}).") from error
    return read_frame(frame, rejected_rows, file.options)


FORMAT = Format(30, lambda file: file.data[:4] == b"PAR1", _read_parquet)
