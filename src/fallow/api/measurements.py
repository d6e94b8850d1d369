"""Reading what a history's stores have measured of some of its runs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from fallow.analysis.job.gpu_needs import with_needs
from fallow.analysis.samples.measured import Measured
from fallow.ingest.inputs import Inputs
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.jobs.table import UNFINISHED
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.options import Filter
from fallow.store.damage import on_damage
from fallow.store.measurements import latest_summaries, read_daily
from fallow.store.raw import SpanMs
from fallow.store.splitting import split_summaries

MOST_SUMMARIES = 1_000_000
_SLACK_MS = 600_000
_FAR_MS = 2**42


def measured_runs(
    history: History, jobs: pl.DataFrame, wanted: pl.DataFrame | None, rows: pl.Expr | None = None
) -> Measured:
    """Measurements matched with `jobs`, from the days on which `wanted` jobs ran, or all. Reads no raw samples."""
    stores, span = (history.stores, None) if wanted is None else _places(history, wanted)
    return Measured.matched(
        read_daily(stores, "summaries", span, wanted=rows), read_daily(stores, "periods", span, wanted=rows), jobs
    )


def measured_if_readable(
    history: History,
    jobs: pl.DataFrame,
    where: Filter,
    on_notice: Callable[[Notice], None],
    wanted: pl.Expr | None = None,
    edges_s: Sequence[int] = (),
) -> Measured:
    """The jobs' measurements, or none and a warning if unreadable. Summaries are split at `edges_s`, to the minute.

    Summaries are held in memory, so only the latest of very many are read. A period that was asked for stays whole.
    """
    times = jobs.lazy().filter(True if wanted is None else wanted).select("start", "end", "state", "run_s")
    stores, span = _places(history, times.collect())
    try:
        with on_damage(on_notice):
            summaries, since = latest_summaries(stores, span, sys.maxsize if where.since else MOST_SUMMARIES)
            if since and span:
                text = f"The store is large, so only its measurements from {since:%Y-%m-%d} on are used."
                on_notice(Notice("warning", f"{text} To use those of another period, however long, give --since."))
                span = round(since.timestamp() * 1000), span[1]
            summaries = split_summaries(stores, summaries, edges_s)
            measured = Measured.matched(summaries, read_daily(stores, "periods", span), jobs)
    except InputError as error:
        on_notice(Notice("warning", "The store's measurements cannot be read, and are left out.", (str(error),)))
        return measured_runs(replace(history, stores=()), jobs, jobs)
    for notice in about_disputed(measured.disputed):
        on_notice(notice)
    return measured


def about_disputed(disputed: pl.DataFrame) -> Iterator[Notice]:
    if disputed.height:
        text = (
            "Some samples match a job's id and time but not its node or user, or match jobs on two clusters. They were "
            "not joined to the job. If Slurm calls the node something else, give that name with --node."
        )
        examples = (f"job {job_id} on {node}" for job_id, node in disputed.head(MAX_EXAMPLES).iter_rows())
        yield Notice("warning", text, tuple(examples))


def jobs_with_needs(
    inputs: Inputs, history: History, jobs: pl.DataFrame, on_notice: Callable[[Notice], None]
) -> pl.DataFrame:
    """`jobs` with columns for how much of a GPU each run needed, where that was measured."""
    return with_needs(jobs, measured_if_readable(history, jobs, inputs.where, on_notice), inputs.settings.findings)


def _places(history: History, jobs: pl.DataFrame) -> tuple[tuple[Path, ...], SpanMs | None]:
    """The stores and the time in which to look for the measurements of these jobs."""
    until = pl.when(UNFINISHED | pl.col("end").is_null()).then(_FAR_MS).otherwise(pl.col("end").dt.epoch("ms"))
    first, last = jobs.drop_nulls("start").select(pl.min("start").dt.epoch("ms"), until.max().alias("last")).row(0)
    return (history.stores, (first - _SLACK_MS, last + _SLACK_MS)) if first else ((), None)
