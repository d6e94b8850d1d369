"""Bringing the index up to date. This runs in a process of its own."""

import pickle
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from fallow.analysis.cluster.inference import with_mig_slices_apart
from fallow.analysis.cluster.sound_runs import sound_runs
from fallow.analysis.findings.rules import RULES, column
from fallow.analysis.findings.sampled import SampledRuns
from fallow.analysis.job.listing import job_table
from fallow.analysis.samples.matching import MATCHED_BY
from fallow.analysis.usage.days import sum_days
from fallow.analysis.usage.runs import SUMMARY_COLUMNS
from fallow.analysis.usage.totals import ENTERED, LEFT
from fallow.api.measurements import measured_batches, unreadable
from fallow.config import Thresholds
from fallow.model.errors import InputError
from fallow.model.jobs.compact import stacked
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import History
from fallow.model.jobs.table import ACCOUNTED_USE, submission_order
from fallow.model.notices import Notice
from fallow.model.progress import listening, report_progress
from fallow.model.units import DAY, HOUR
from fallow.portal.index.outline import Outline
from fallow.portal.index.records import RECORDED, ROW_GROUP
from fallow.portal.index.survey import (
    DAY_OF_JOB,
    Survey,
    name_for,
    read_month,
    survey_jobs,
    survey_measurements,
)
from fallow.store.daily_files import DailyFiles
from fallow.store.damage import on_damage
from fallow.store.job_files import month_span
from fallow.store.measurements import day_of

# A part has the jobs submitted in one month, or in as many of its days as reach this number.
PART_JOBS = 80_000
# Jobs this near in time may own a sample, or be an earlier run.
_MARGIN_S = 2 * DAY
c = pl.col


@dataclass(frozen=True)
class Sums:
    """One part's usage by day; its findings by user, account and the days `entered` and `left`; the GPU models seen."""

    days: pl.DataFrame
    findings: pl.DataFrame
    models: pl.DataFrame
    notices: tuple[Notice, ...] = ()
    lacks_files: bool = False


@dataclass(frozen=True)
class Index:
    """One cluster's. Each of `parts` is its jobs' Parquet file, and has its pickled `Sums` beside it."""

    outline: Outline
    parts: tuple[Path, ...]
    witnesses: pl.DataFrame
    notices: tuple[Notice, ...]
    files: frozenset[str]


@dataclass(frozen=True)
class _Cluster:
    outline: Outline
    recent: pl.DataFrame
    survey: Survey

    def days_near(self, span: Span) -> pl.DataFrame:
        """The days of submission that have a job that was there in the span."""
        return self.survey.days.filter(c("day") < span[1], (c("left") >= span[0]) | (c("day") >= span[0]))

    def jobs_near(self, span: Span) -> pl.DataFrame:
        wanted = DAY_OF_JOB.lt(span[1]) & (LEFT.ge(span[0]) | DAY_OF_JOB.ge(span[0]))
        months = self.days_near(span)["month"].unique().sort()
        return stacked([History().jobs, *(read_month(self.outline, month, self.recent, wanted) for month in months)])


def update_index(
    outlines: Mapping[str, Outline], recent: Mapping[str, pl.DataFrame], cache: Path, limits: Thresholds
) -> dict[str, Index]:
    """Makes the parts that `cache` lacks. `recent` has clusters' jobs that the store may not have yet."""
    used, clusters, indexes = set[str](), dict[str, _Cluster](), {}
    for name, outline in outlines.items():
        news = recent.get(name, History().jobs)
        clusters[name] = _Cluster(outline, news, survey_jobs(outline, news, cache, used))
    for name, own in clusters.items():
        stamps, spans, parts = survey_measurements(own.outline.history.stores), list(_spans(own.survey.days)), []
        others = [other for other in clusters.values() if other is not own and stamps]
        setting = limits, own.outline.cluster, own.outline.site.qos, own.outline.history.stores, own.survey.shown
        setting_name = name_for(setting)
        for nth, span in enumerate(spans):
            report_progress("Reading the store", nth / len(spans))
            days = own.survey.days.filter(c("day").is_between(*span, closed="left"))
            near = span[0] - _MARGIN_S, max([span[1], *days["measured_until"].drop_nulls()]) + _MARGIN_S
            ran_until = own.days_near(span).select(c("ran_until").clip(upper_bound=span[1]))
            inputs = [[*each.days_near(near)["digest"]] for each in (own, *others)], [*ran_until.to_series()]
            first, last = (day_of(1000 * max(0, edge)) for edge in near)
            measured = sorted(item for item in stamps.items() if first <= item[0] <= last)
            used.add(part := name_for(name, span, inputs, [*days["ran_until"]], measured, setting_name))
            parts.append(path := cache / f"{part}.parquet")
            if not _is_made(path):
                with listening(lambda *_: None):
                    _save(path, _build(own, others, span, near, limits, path.with_suffix(".jobs")))
        indexes[name] = Index(own.outline, tuple(parts), own.survey.witnesses, own.survey.notices, frozenset())
    return {name: replace(index, files=frozenset(used)) for name, index in indexes.items()}


def _is_made(path: Path) -> bool:
    """A part that lacks some file's rows is made again each hour, since a file system's fault may pass."""
    lacking = path.with_suffix(".lacking")
    return path.exists() and not (lacking.exists() and time.time() - lacking.stat().st_mtime > HOUR)


def _save(path: Path, sums: Sums) -> None:
    """The jobs' file gets its name last, so a part that has it is whole."""
    path.with_suffix(".pickle").write_bytes(pickle.dumps(sums))
    path.with_suffix(".lacking").unlink(missing_ok=True)
    if sums.lacks_files:
        path.with_suffix(".lacking").touch()
    path.with_suffix(".jobs").replace(path)


def _spans(days: pl.DataFrame) -> Iterator[Span]:
    """Each part's days. The cuts do not move when later days are added."""
    counts = dict(days.group_by("day").agg(pl.sum("jobs")).rows())
    if counts.pop(0, None):
        yield 0, DAY
    if not counts:
        return
    begin, last, jobs = min(counts), days.select(pl.max("ran_until")).item(), 0
    for day in range(begin, last + 1, DAY):
        jobs += counts.get(day, 0)
        month_end = month_span(f"{datetime.fromtimestamp(day, UTC):%Y-%m}")[1]
        if jobs >= PART_JOBS or day + DAY == month_end or day + DAY > last:
            if days.filter(c("day").is_between(1, day), c("left") >= begin).height:
                yield begin, day + DAY
            begin, jobs = day + DAY, 0


def _build(own: _Cluster, others: list[_Cluster], span: Span, near: Span, limits: Thresholds, path: Path) -> Sums:
    damage = list[Notice]()
    with on_damage(damage.append):
        rivals = [each.jobs_near(near).with_columns(cluster=pl.lit(each.outline.name)) for each in others]
        other_jobs = pl.concat(jobs.select(MATCHED_BY) for jobs in rivals) if rivals else None
        history = replace(own.outline.history, jobs=own.jobs_near(near), other_jobs=other_jobs)
        try:
            sums = _summed(own, history, span, near, limits, path)
        except InputError as error:
            damage.append(unreadable(error))
            sums = _summed(own, replace(history, stores=()), span, near, limits, path)
    return replace(sums, notices=(*damage, *sums.notices), lacks_files=bool(damage))


def _summed(own: _Cluster, history: History, span: Span, near: Span, limits: Thresholds, path: Path) -> Sums:
    """Also writes the part's jobs to `path`."""
    notices = list[Notice]()
    outline, jobs, is_own = own.outline, history.jobs, DAY_OF_JOB.is_between(*span, closed="left")
    sound_runs(jobs.filter(is_own), notices.append)
    sound = with_mig_slices_apart(sound_runs(jobs, lambda _: None), outline.cluster, notices)
    files = DailyFiles(history.stores, "summaries", SUMMARY_COLUMNS, (1000 * span[0], 1000 * span[1] - 1))
    summaries = ((day // 1000, files.read((day, day), c("holder") == "job")) for day in files.days_ms)
    days = sum_days(sound, summaries, history.other_jobs, span, outline.cluster, outline.site)
    del sound
    # A witness that is there already would be its own rival for samples.
    witnesses = own.survey.witnesses.join(jobs, on=["job_id", "submit", "start"], how="anti", nulls_equal=True)
    history = replace(history, jobs=pl.concat([jobs, witnesses]), cluster=outline.cluster)
    measured_ms = 1000 * span[0] - 1, 1000 * (near[1] - _MARGIN_S) + 600_000
    measured = SampledRuns.of(measured_batches(history.stores, history.jobs, history.other_jobs, measured_ms), limits)
    verdicts = [column(rule) for rule in RULES]
    table = job_table(history, measured, is_own, limits, verdicts)
    table = table.hstack(history.jobs.filter(is_own).select(c(*ACCOUNTED_USE).name.prefix(RECORDED)))
    order = submission_order(table)
    table.drop(verdicts)[order].write_parquet(path, row_group_size=ROW_GROUP, statistics=False, compression_level=1)
    return Sums(days, findings_by_day(table), measured.models, tuple(dict.fromkeys(notices)))


def findings_by_day(table: pl.DataFrame) -> pl.DataFrame:
    days = {"entered": (ENTERED // DAY).cast(pl.Int32), "left": (LEFT // DAY).cast(pl.Int32)}
    hours = table.select("user", "account", *(c(column(rule)).alias(rule.name) for rule in RULES), **days)
    keys = ["user", "account", *days]
    found = hours.unpivot(index=keys, variable_name="rule", value_name="hours").drop_nulls("hours")
    return found.group_by(*keys, "rule").agg(pl.sum("hours"), jobs=pl.len())
