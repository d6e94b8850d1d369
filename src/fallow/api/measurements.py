"""Reading what a history's stores have measured of some of its runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import polars as pl

from fallow.analysis.gpu_needs import with_needs
from fallow.analysis.measured import Measured
from fallow.config import load_settings
from fallow.model.errors import InputError
from fallow.model.history import History
from fallow.model.jobs import UNFINISHED
from fallow.model.notices import Notice
from fallow.store.damage import on_damage
from fallow.store.measurements import read_daily
from fallow.store.splitting import split_summaries

_SLACK_MS = 600_000
_FAR_MS = 2**42


def measured_runs(
    history: History,
    jobs: pl.DataFrame,
    wanted: pl.DataFrame | None,
    rows: pl.Expr | None = None,
    edges_s: Sequence[int] = (),
) -> Measured:
    """Matched with `jobs`, for the days on which the `wanted` jobs ran, or for all. Raw samples are not read.

    Summaries are split at `edges_s`, to the minute.
    """
    span, stores = None, history.stores
    if wanted is not None:
        until = pl.when(UNFINISHED | pl.col("end").is_null()).then(_FAR_MS).otherwise(pl.col("end").dt.epoch("ms"))
        first, last = (
            wanted.drop_nulls("start").select(pl.min("start").dt.epoch("ms"), until.max().alias("last")).row(0)
        )
        span, stores = ((first - _SLACK_MS, last + _SLACK_MS), stores) if first else (None, ())
    summaries, periods = (read_daily(stores, name, span, wanted=rows) for name in ("summaries", "periods"))
    return Measured.matched(split_summaries(stores, summaries, edges_s), periods, jobs)


def measured_if_readable(
    history: History,
    jobs: pl.DataFrame,
    on_notice: Callable[[Notice], None],
    wanted: pl.Expr | None = None,
    edges_s: Sequence[int] = (),
) -> Measured:
    """For commands that have much to say without measurements."""
    try:
        times = jobs.lazy().filter(True if wanted is None else wanted).select("start", "end", "state", "run_s")
        with on_damage(on_notice):
            return measured_runs(history, jobs, times.collect(), edges_s=edges_s)
    except InputError as error:
        on_notice(Notice("warning", "The store's measurements cannot be read, and are left out.", (str(error),)))
        return measured_runs(replace(history, stores=()), jobs, jobs)


def jobs_with_needs(history: History, jobs: pl.DataFrame, on_notice: Callable[[Notice], None]) -> pl.DataFrame:
    """With what each run needed of a card, where that was measured."""
    return with_needs(jobs, measured_if_readable(history, jobs, on_notice), load_settings().findings)
