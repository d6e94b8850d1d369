"""A table of jobs in a Parquet file."""

import io

import polars as pl

from fallow.formats.base import File, Format
from fallow.formats.ledger import Ledger
from fallow.formats.tables import read_frame
from fallow.model.history import History
from fallow.model.limits import check_unpacked

# About what a job takes as text.
_ROW_BYTES = 100


def _read_parquet(file: File) -> History:
    data, ledger = file.data[:], Ledger(file.name, place="row")
    try:
        check_unpacked(_ROW_BYTES * pl.scan_parquet(data).select(pl.len()).collect().item(), len(data))
        frame = pl.read_parquet(io.BytesIO(data))
    except OverflowError as error:
        raise ledger.error(f"{error}.") from error
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise ledger.error(f"the Parquet file is damaged ({error}).") from error
    return read_frame(frame, ledger, file.options)


FORMAT = Format(30, lambda file: file.data[:4] == b"PAR1", _read_parquet)
