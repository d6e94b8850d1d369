"""SQL over a store."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import get_args

import polars as pl

from fallow.analysis.cluster.inference import with_mig_slices_apart
from fallow.analysis.cluster.sound_runs import sound_runs
from fallow.analysis.samples.job_usage import run_usage
from fallow.analysis.usage.runs import AMOUNTS
from fallow.api.inputs import warn
from fallow.api.measurements import measured_batches
from fallow.api.usage import amounts_of, usage_of
from fallow.config import load_settings
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.inputs import Inputs
from fallow.ingest.sources import histories_of
from fallow.ingest.stores import OUTLINE, stored_parts
from fallow.model.jobs.history import History
from fallow.model.jobs.table import with_derived
from fallow.model.notices import Notice
from fallow.model.options import Filter, UsageKey
from fallow.model.timeline import ALWAYS
from fallow.store.damage import on_damage, tell
from fallow.store.query import run_query, words_of


def query_store(
    query: str, *, store: Path | str | None = None, on_notice: Callable[[Notice], None] = warn
) -> pl.DataFrame:
    """Run a query, in the SQL of Polars, over a store's tables. docs/formats.md lists them.

    Each damaged file that was skipped goes to `on_notice`, and by default becomes a Python warning.
    """
    folder = load_settings().store_folder(store)
    inputs = Inputs.of(folder)

    @cache
    def histories(*, whole: bool) -> list[History]:
        found = histories_of(stored_parts(folder, None if whole else OUTLINE), inputs)
        for notice in (notice for history in found for notice in history.notices if notice.source is None):
            if notice.level == "warning":
                tell(notice)
        return found

    def of_each(table: Callable[[History], pl.DataFrame], *, whole: bool = True) -> pl.DataFrame:
        return pl.concat(
            (_named(table(history), history) for history in histories(whole=whole)), how="vertical_relaxed"
        )

    # Measuring every run takes long, so it is done only for a query that may show the result.
    is_measured = not words_of(query).isdisjoint({"*", *AMOUNTS})
    tables = {
        "jobs": partial(of_each, partial(_jobs, inputs, is_measured=is_measured)),
        "outages": partial(of_each, lambda history: history.outages, whole=False),
        "usage": partial(of_each, _runs),
        **{
            f"usage_by_{key}": partial(of_each, partial(_usage, folder, key), whole=False) for key in get_args(UsageKey)
        },
    }
    with on_damage(on_notice):
        histories(whole=False)
        return run_query(folder, query, tables)


def _named(table: pl.DataFrame, history: History) -> pl.DataFrame:
    name = pl.lit(history.cluster_name, pl.String)
    return table.with_columns(cluster=pl.coalesce("cluster", name) if "cluster" in table.columns else name)


def _jobs(inputs: Inputs, history: History, *, is_measured: bool) -> pl.DataFrame:
    if not is_measured:
        return with_derived(history.jobs)
    jobs = history.jobs.with_row_index("nth")
    sound = with_mig_slices_apart(sound_runs(jobs, tell), stated_cluster(inputs, history), [])
    measured = amounts_of(inputs, history, tell)(sound, history.other_jobs, ALWAYS).select("nth", *AMOUNTS)
    return with_derived(jobs).join(measured, on="nth", how="left", maintain_order="left").drop("nth")


def _runs(history: History) -> pl.DataFrame:
    batches = measured_batches(history.stores, history.jobs, history.other_jobs)
    return pl.concat(run_usage(batch.usage).drop("run", "record") for batch in batches).sort(
        "start", maintain_order=True
    )


def _usage(store: Path, key: UsageKey, history: History) -> pl.DataFrame:
    return usage_of(Inputs.of(store, where=Filter(cluster_name=history.cluster_name)), key).rows
