"""Reading what a history's stores have measured of some of its runs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path

import polars as pl

from fallow.analysis.findings.sampled import SampledRuns
from fallow.analysis.job.gpu_needs import with_needs
from fallow.analysis.job.run_use import with_run_use
from fallow.analysis.samples.measured import Measured
from fallow.ingest.inputs import Inputs
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import History
from fallow.model.jobs.table import UNFINISHED
from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.samples.usage import PERIODS, USAGE
from fallow.model.units import DAY_MS
from fallow.store.daily_files import ALL_TIME, DailyFiles
from fallow.store.damage import on_damage
from fallow.store.raw import SpanMs

_SLACK_MS = 600_000
_FAR_MS = 2**42
c = pl.col


def measured_runs(
    history: History,
    jobs: pl.DataFrame,
    wanted: pl.DataFrame | None,
    rows: pl.Expr | None = None,
    nodes: Collection[str] | None = None,
) -> Measured:
    """Measurements matched with `jobs`, from the days on which `wanted` jobs ran, or all. Reads no raw samples."""
    stores, span = (history.stores, ALL_TIME) if wanted is None else _places(history, wanted)
    summaries, periods = (
        DailyFiles(stores, table, span_ms=span, nodes=nodes).read(wanted=rows) for table in ("summaries", "periods")
    )
    return Measured.matched(summaries, periods, jobs, history.other_jobs)


def measured_batches(
    stores: Sequence[Path],
    jobs: pl.DataFrame,
    others: pl.DataFrame | None,
    span: SpanMs = ALL_TIME,
    edges_s: Sequence[int] = (),
) -> Iterator[Measured]:
    """All measurements in the span, in batches of whole runs. Summaries are split at `edges_s`, to the minute."""
    summaries, periods = (DailyFiles(stores, table, span_ms=span) for table in ("summaries", "periods"))
    pending, begin = Measured.matched(pl.DataFrame(schema=USAGE), pl.DataFrame(schema=PERIODS), jobs), span[0]
    for rows, end in summaries.batches(span, edges_s):
        usage = pl.concat([pending.usage, rows], how="diagonal")
        searched = pl.concat([pending.periods, periods.read((begin, end - 1))], how="diagonal")
        found = Measured.matched(usage, searched, jobs, others)
        # Without a record, rows up to a day apart are one run.
        last = (
            pl.when(c("record").is_null()).then(c("end").dt.epoch("ms") + DAY_MS).otherwise(c("run_end").dt.epoch("ms"))
        )
        unfinished = found.usage.filter(last.fill_null(_FAR_MS) + _SLACK_MS > end)["run"].unique()
        goes_on = c("run").is_in(unfinished.implode())
        pending, begin = found.only(goes_on), end
        yield found.only(~goes_on)
    yield pending


def measured_if_readable(
    inputs: Inputs,
    history: History,
    jobs: pl.DataFrame,
    on_notice: Callable[[Notice], None],
    wanted: pl.Expr | None = None,
    covers: Sequence[Span] | None = None,
) -> SampledRuns:
    """What samples say of each of the jobs, also within `covers`; or nothing and a warning, if they cannot be read."""
    times = jobs.lazy().filter(True if wanted is None else wanted).select("start", "end", "state", "run_s")
    (stores, span), limits = _places(history, times.collect()), inputs.settings.findings
    try:
        with on_damage(on_notice):
            batches = measured_batches(stores, jobs, history.other_jobs, span, sorted(chain(*covers or ())))
            measured = SampledRuns.of(batches, limits, covers)
    except InputError as error:
        on_notice(unreadable(error))
        return SampledRuns.of(measured_batches((), jobs, None), limits, covers)
    for notice in about_disputed(measured.disputed):
        on_notice(notice)
    return measured


def unreadable(error: InputError) -> Notice:
    return Notice("warning", "The store's measurements cannot be read, and are left out.", (str(error),))


def about_disputed(disputed: pl.DataFrame) -> Iterator[Notice]:
    if disputed.height:
        text = (
            "Some samples match a job's id and time but not its node or user, or match jobs on two clusters. They were "
            "not joined to the job. If Slurm calls the node something else, give that name with --node."
        )
        examples = (f"job {job_id} on {node}" for job_id, node in disputed.head(MAX_EXAMPLES).iter_rows())
        yield Notice("warning", text, tuple(examples))


def jobs_with_needs(
    inputs: Inputs, history: History, jobs: pl.DataFrame, on_notice: Callable[[Notice], None], *, and_use: bool = False
) -> pl.DataFrame:
    """`jobs` with columns for how much of a GPU each run needed, where that was measured, and those of RUN_USE."""
    measured, limits = measured_if_readable(inputs, history, jobs, on_notice), inputs.settings.findings
    return with_needs(with_run_use(jobs, measured, limits) if and_use else jobs, measured, limits)


def _places(history: History, jobs: pl.DataFrame) -> tuple[tuple[Path, ...], SpanMs]:
    """The stores and the time in which to look for the measurements of these jobs."""
    until = pl.when(UNFINISHED | pl.col("end").is_null()).then(_FAR_MS).otherwise(pl.col("end").dt.epoch("ms"))
    first, last = jobs.drop_nulls("start").select(pl.min("start").dt.epoch("ms"), until.max().alias("last")).row(0)
    return (history.stores, (first - _SLACK_MS, last + _SLACK_MS)) if first else ((), ALL_TIME)
