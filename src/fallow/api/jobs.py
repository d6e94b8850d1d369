"""The job table."""

from collections.abc import Callable, Sequence
from datetime import datetime

import polars as pl

from fallow.analysis.cluster.missing_data import missing_columns
from fallow.analysis.job.listing import job_table
from fallow.api.inputs import read_histories, warn
from fallow.api.measurements import measured_if_readable
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.site import full_filter
from fallow.model.errors import InputError
from fallow.model.jobs.compact import stacked
from fallow.model.jobs.history import SHIFTED, History
from fallow.model.jobs.runs import shifted_twins
from fallow.model.jobs.table import in_period, owned_by, submission_order
from fallow.model.notices import Notice
from fallow.model.options import Filter, ReadOptions, as_names
from fallow.model.units import counted
from fallow.slurm.ids import parse_state

_WASTED = "-wasted_gpu_hours"


def read_jobs(
    sources: Sources = None,
    *,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    states: Sequence[str] = (),
    sort: Sequence[str] = (),
    on_notice: Callable[[Notice], None] = warn,
    now: datetime | None = None,
) -> pl.DataFrame:
    """One row for each run of a job, in order of the `sort` columns (`-run_s` for descending). Without them, those
    that wasted most come first where that is known, and the rest in order of submission.

    A frame cannot carry notices, so each goes to `on_notice`. By default, warnings become Python warnings.
    """
    inputs = Inputs.of(sources, where=where, reading=reading, now=now)
    histories, tables = read_histories(inputs), []
    for notice in dict.fromkeys(notice for history in histories for notice in history.notices):
        on_notice(notice)
    # With no other reference, each column is freed as soon as it has been sorted.
    while histories:
        tables.append(_table(inputs, histories.pop(0), as_names(states), on_notice))
    table = tables.pop() if len(tables) == 1 else pl.concat(tables, how="vertical_relaxed")
    table = stacked([table], submission_order(table))
    sort = [_WASTED if key == "wasted" else key for key in as_names(sort)]
    if not sort and table["wasted_gpu_hours"].count():
        sort = [_WASTED]
    columns = [key.removeprefix("-") for key in sort]
    if unknown := [column for column in columns if column not in table.columns]:
        raise InputError(f"--sort: there is no column {unknown[0]!r}. The columns are {', '.join(table.columns)}.")
    if not columns:
        return table
    keys = [
        pl.col(name).str.extract_all("[0-9]+").cast(pl.List(pl.Float64)) if name == "job_id" else name
        for name in columns
    ]
    order = pl.arg_sort_by(keys, descending=[key.startswith("-") for key in sort], nulls_last=True, maintain_order=True)
    return stacked([table], table.select(order).to_series())


def _table(
    inputs: Inputs, history: History, states: Sequence[str], on_notice: Callable[[Notice], None]
) -> pl.DataFrame:
    for notice in missing_columns(history.jobs) if history.jobs.height else ():
        on_notice(notice)
    if twins := len(shifted_twins(history.jobs)):
        on_notice(Notice("warning", SHIFTED.format(runs=counted(twins, "run"))))
    where = full_filter(inputs, history)
    wanted = in_period(where) & owned_by(where)
    if states:
        wanted &= pl.col("state").is_in([parse_state(state) for state in states]).fill_null(False)
    if history.jobs.height and not history.jobs.select(wanted.any()).item():
        on_notice(Notice("note", f"The filters leave none of {counted(history.jobs.height, 'job')}."))
    measured = measured_if_readable(inputs, history, history.jobs, on_notice, wanted)
    return job_table(history, measured, wanted, inputs.settings.findings)
