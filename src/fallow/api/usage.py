"""Use, waits, waste and billing by group or by month, and a statement for each account."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import get_args

import polars as pl

from fallow.analysis.cluster.inference import with_mig_slices_apart
from fallow.analysis.cluster.scoping import gap_warning
from fallow.analysis.cluster.sound_runs import sound_runs
from fallow.analysis.usage.periods import Periods
from fallow.analysis.usage.result import Usage
from fallow.analysis.usage.runs import SUMMARY_COLUMNS, with_amounts
from fallow.analysis.usage.totals import JobBatch, Measure, Totals, sum_usage, usage_table
from fallow.api.inputs import read_history
from fallow.api.measurements import unreadable
from fallow.ingest.choosing import only_one
from fallow.ingest.clusters import stated_cluster
from fallow.ingest.inputs import Inputs, Sources
from fallow.ingest.live import DEFAULT_SPAN
from fallow.ingest.site import account_parents, stated_site, with_child_accounts
from fallow.ingest.sources import histories_of, lone_store
from fallow.ingest.stores import OUTLINE, can_stream, job_batches, stored_parts
from fallow.model.errors import InputError, attempting
from fallow.model.jobs.coverage import Span, clipped, settle_coverage, union
from fallow.model.jobs.history import History
from fallow.model.jobs.table import is_dated, owned_by
from fallow.model.notices import Notice
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions, UsageKey
from fallow.model.timeline import ALWAYS
from fallow.model.units import listed, time_zone
from fallow.report.usage.statement import statement_pages
from fallow.slurm.sacct import SAVE_COMMAND
from fallow.store.daily_files import DailyFiles
from fallow.store.damage import on_damage
from fallow.store.states import folder_name
from fallow.system.access import PRIVATE, enterable
from fallow.system.files import write_text

NOT_COMPARED = Notice("note", "To compare with the period before, give one, as in --since 7d.")


def summarise_usage(
    sources: Sources = None,
    *,
    by: UsageKey = "user",
    cluster: ClusterOptions | None = None,
    slurm: SlurmOptions | None = None,
    where: Filter | None = None,
    reading: ReadOptions | None = None,
    now: datetime | None = None,
) -> Usage:
    """Hours, waits, waste, energy and billing for each group, with the change from the period or the month before."""
    if by not in get_args(UsageKey):
        raise InputError(f"usage is by one of {listed(get_args(UsageKey))}, not by {by!r}.")
    return usage_of(Inputs.of(sources, cluster=cluster, slurm=slurm, where=where, reading=reading, now=now), by)


def write_statements(usage: Usage, out: Path | str) -> list[Path]:
    """Write a one-page statement for each account into the folder `out`, as ACCOUNT.html."""
    pages = dict(statement_pages(usage))
    if not pages:
        why = "the log gives no job's Account" if usage.rows.height else "no job was chosen"
        raise InputError(f"there are no statements to write, because {why}.")
    return write_statement_pages(pages, out)


def write_statement_pages(pages: Mapping[str, str], out: Path | str) -> list[Path]:
    with attempting(f"make the folder {out}"):
        Path(out).mkdir(enterable(PRIVATE), exist_ok=True)
    paths = {Path(out, f"{folder_name(account)[:240]}.html"): page for account, page in pages.items()}
    for path, page in paths.items():
        write_text(path, page)
    return list(paths)


def usage_of(inputs: Inputs, by: UsageKey) -> Usage:
    notices: list[Notice] = []
    with on_damage(notices.append):
        inputs, history, batches = _read(inputs)
        parents, cluster = account_parents(inputs, history), stated_cluster(inputs, history)
        periods, where = _periods(inputs, history), with_child_accounts(inputs.where, parents)
        sound = (
            replace(b, jobs=with_mig_slices_apart(sound_runs(b.jobs, notices.append), cluster, notices))
            for b in batches
        )
        totals = sum_usage(sound, periods, owned_by(where), amounts_of(inputs, history, notices.append), cluster)
    return as_usage(totals, by, periods, inputs.where, history, parents, notices)


def as_usage(
    totals: Totals,
    by: UsageKey,
    periods: Periods,
    where: Filter,
    history: History,
    parents: Mapping[str, str],
    notices: Iterable[Notice],
) -> Usage:
    rows = usage_table(totals.rows, by, periods)
    notices = [*notices, *_about(rows, by, periods, where)]
    since, until = [datetime.fromtimestamp(edge, UTC) for edge in totals.span] if totals.span else (None, None)
    return Usage(
        by=by,
        rows=rows,
        cluster_name=history.cluster_name,
        since=since,
        until=until,
        filter=where,
        traits=history.traits,
        notices=tuple(dict.fromkeys([*history.notices, *notices])),
        totals=totals,
        periods=periods,
        parents=parents,
    )


def amounts_of(inputs: Inputs, history: History, tell: Callable[[Notice], None]) -> Measure:
    cluster = stated_cluster(inputs, history)
    site = stated_site(inputs, history, cluster)
    try:
        summaries = DailyFiles(history.stores, "summaries", SUMMARY_COLUMNS)
    except InputError as error:
        tell(unreadable(error))
        summaries = DailyFiles((), "summaries", SUMMARY_COLUMNS)

    def measure(jobs: pl.DataFrame, others: pl.DataFrame | None, span: Span) -> pl.DataFrame:
        batches = (rows for rows, _ in summaries.batches((1000 * span[0], 1000 * span[1] - 1), span))
        return with_amounts(jobs, batches, others, span, cluster, site)

    return measure


def _read(inputs: Inputs) -> tuple[Inputs, History, Iterable[JobBatch]]:
    """The history, and its jobs in batches. A store's jobs stay on disk until they are needed."""
    if (store := lone_store(inputs)) and can_stream(parts := stored_parts(store, OUTLINE)):
        history = only_one(histories_of(parts, inputs))
        if history.covers or history.estimated_covers:
            return inputs, history, job_batches(parts, history)
    asked = inputs
    if not (store or inputs.sources):
        # Slurm is asked for the period before, too.
        until = inputs.where.until or inputs.now()
        since = inputs.where.since or until - DEFAULT_SPAN
        inputs = replace(inputs, where=replace(inputs.where, since=since))
        asked = replace(inputs, where=replace(inputs.where, since=since - (until - since) - timedelta(days=3)))
    history = read_history(asked)
    if history.jobs.height and not is_dated(history.jobs):
        raise InputError(f"the log does not say when jobs ran. On Slurm, save one with: {SAVE_COMMAND}")
    covers = settle_coverage(history.jobs, history.covers, history.estimated_covers)
    if not history.covers:
        history = replace(history, estimated_covers=covers)
    return inputs, history, [JobBatch(history.jobs, history.other_jobs, ALWAYS[1])]


def _periods(inputs: Inputs, history: History) -> Periods:
    since, until = (moment and round(moment) for moment in inputs.where.seconds)
    covers = union([*history.covers, *history.estimated_covers], estimated=bool(history.estimated_covers))
    # Of the time outside a collection's period, it has only the jobs that reach into it.
    opening = covers[0][0] if history.covers and covers[0][0] == history.covers[0][0] else ALWAYS[0]
    closing = covers[-1][1] if history.covers and covers[-1][1] == history.covers[-1][1] else ALWAYS[1]
    # The period before ends sharply, so this one must not go on while the last jobs drain.
    if since and covers and since < covers[-1][1]:
        closing = min(closing, covers[-1][1] + 1)
    current = int(since or opening), int(until or (closing if (since or 0) < closing else ALWAYS[1]))
    periods = Periods.of(current, covers, time_zone(inputs.reading.timezone))
    return periods if since else replace(periods, previous=None)


def _about(rows: pl.DataFrame, by: UsageKey, periods: Periods, where: Filter) -> Iterator[Notice]:
    if rows.is_empty():
        flags = [f"--{name}" for name in (*where.names, *(name for name in ("since", "until") if getattr(where, name)))]
        yield Notice("warning", f"No job matches {listed(flags)}." if flags else "The source has no jobs.")
        return
    yield from gap_warning(clipped(periods.covers, *periods.current), "The totals lack the jobs of that time.")
    held, measured = (float(rows[name].sum()) for name in ("gpu_hours", "measured_gpu_hours"))
    if held and not measured:
        text = (
            "Nothing measured these GPUs, so waste is unknown. Lost hours are those of jobs that failed or timed out."
        )
        yield Notice("note", text)
    elif measured < 0.95 * held:
        yield Notice("note", f"Waste is of the {measured / held:.0%} of GPU-hours that were measured.")
    if by != "month" and rows["name"].count() == 0:
        yield Notice("warning", f"The log does not give each job's {by.replace('gpu_', 'GPU ')}.")
    if by == "month":
        if partial := tuple(
            name for name in rows["name"] if not periods.is_whole(periods.month(name)[0], periods.current)
        ):
            yield Notice("note", "Only a part of some months is covered, so their totals are not compared.", partial)
    elif not periods.previous:
        yield NOT_COMPARED
    elif not (periods.is_whole(periods.previous) and periods.is_whole(periods.current)):
        yield Notice("note", "The log lacks a part of this period or of the one before, so totals are not compared.")
