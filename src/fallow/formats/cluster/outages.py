"""Nodes' down time, from `sacctmgr show event`."""

import polars as pl

from fallow.formats.jobs.fields import Dialect, plain
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.text.times import read_times
from fallow.formats.text.values import Cells
from fallow.model.jobs.history import History
from fallow.model.jobs.table import OUTAGE_SCHEMA, shaped
from fallow.model.options import ReadOptions

_FIELDS = {"timestart": "start", "timeend": "end", "nodename": "node"}
_FIELDS |= {name: name for name in ("start", "end", "state", "cluster")}


def is_event_list(names: tuple[str, ...]) -> bool:
    found = {_FIELDS.get(plain(name)) for name in names}
    return {"node", "start", "end"} <= found and not any(plain(name).startswith("job") for name in names)


def event_dialect(names: tuple[str, ...], rejected_rows: RejectedRows) -> Dialect:
    if "name" in map(plain, names):
        raise rejected_rows.error("it lists reservations, not jobs or down time. Give it with --slurm-config.")
    positions = {_FIELDS[plain(name)]: at for at, name in enumerate(names) if plain(name) in _FIELDS}
    return Dialect(positions, from_slurm=True)


def read_outages(table: pl.DataFrame, rejected_rows: RejectedRows, options: ReadOptions) -> History:
    # Rows without a node record changes to the cluster's size. A node powered down to save energy is still available.
    cells = Cells(table.filter(pl.col("node").str.strip_chars() != ""), rejected_rows)
    times = read_times(cells, cells.nothing(pl.Int64()), options)
    events = pl.DataFrame({name: cells.text(name).str.strip_chars() for name in ("node", "state", "cluster")})
    events = events.with_columns(
        pl.col("state").str.to_uppercase(), start=times["start"] * 1000, end=times["end"] * 1000
    )
    events = cells.without_faults(shaped(events, OUTAGE_SCHEMA))
    outages = events.drop_nulls("start").filter(~pl.col("state").str.contains("^IDLE|^POWER").fill_null(False))
    return History(outages=outages, sources=(rejected_rows.source,), notices=rejected_rows.close(events.height))
