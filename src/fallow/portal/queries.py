"""The one place that decides who sees what. Pages, the API, exports and the commands get their data only from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import polars as pl

from fallow.analysis.job.study import JobStudy
from fallow.analysis.samples.matching import MATCHED_BY
from fallow.analysis.usage.days import over_time
from fallow.analysis.usage.result import Usage
from fallow.ingest.site import with_child_accounts
from fallow.model.errors import InputError
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import History
from fallow.model.jobs.table import conform
from fallow.model.notices import Notice
from fallow.model.options import Filter, UsageKey
from fallow.model.units import listed
from fallow.portal import usage
from fallow.portal.catalogue import Catalogue
from fallow.portal.errors import BusyError, ForbiddenError, NotFoundError
from fallow.portal.listing import NEVER, Bounds, Search, among, has_id, owned
from fallow.portal.present import Overview, Present
from fallow.portal.replays import report_of, whatif_of
from fallow.portal.state import PortalState
from fallow.portal.studies import Run, read_samples, show_result, show_study, show_table
from fallow.portal.tasks import Kind, Task
from fallow.portal.viewers import Viewer
from fallow.present.snapshot import Snapshot
from fallow.report.usage.statement import statement_page
from fallow.store.raw import SpanMs

T = TypeVar("T")
Owner = Literal["user", "account"]
MOST_ROWS = 100_000
_NO_SUCH_JOB = "there is no such job among those that you may see. A new job takes up to a minute to appear."
c = pl.col


class SeveralPartsError(InputError):
    """The id is that of an array or a heterogeneous job."""


@dataclass(frozen=True)
class Found:
    """One page of a list, and how many rows there are in all."""

    rows: pl.DataFrame
    total: int


@dataclass(frozen=True)
class Trend:
    rows: pl.DataFrame
    span: Span
    notices: tuple[Notice, ...]


class Queries:
    """What one viewer may know of one cluster."""

    def __init__(self, state: PortalState, viewer: Viewer, cluster_name: str | None) -> None:
        self._state, self.viewer, outlines = state, viewer, state.indexer.outlines
        self.cluster_names = tuple(outlines)
        self.cluster_name = (cluster_name or "").strip().lower() or state.local_name or self.cluster_names[0]
        if self.cluster_name not in outlines:
            # As with --cluster-name, a cluster that has no name takes any.
            if self.cluster_names != ("",):
                raise NotFoundError(f"there is no such cluster. The store has {listed(self.cluster_names)}.")
            self.cluster_name = ""
        self._outline = outlines[self.cluster_name]
        self.traits = self._outline.history.traits
        self.accounts = self._with_children(Filter(accounts=viewer.accounts)).accounts

    def now(self) -> Snapshot:
        found = self._present.snapshot
        if not self.viewer.is_operator:
            found = self._present.seen_by(self.viewer.user, self.accounts)
        return replace(found, notices=self.viewer.redacted([*found.notices, *self._state.readers.troubles]))

    def overview(self) -> Overview:
        return self._present.overview

    def notices(self) -> tuple[Notice, ...]:
        return self.viewer.redacted([*self._catalogue.notices, *self._state.readers.troubles])

    def jobs(self, search: Search, offset: int, limit: int) -> Found:
        rows, total = self._found(search, offset, limit)
        return Found(self._catalogue.listed(rows), total)

    def export(self, search: Search, limit: int | None, view: Callable[[pl.DataFrame], T]) -> T:
        """`view` of the jobs with every column. Too many are refused, so that no export lacks rows unnoticed."""
        rows, total = self._found(search, 0, MOST_ROWS if limit is None else limit)
        if limit is None and total > MOST_ROWS:
            raise InputError(f"{total:,} jobs match, and an export has at most {MOST_ROWS:,}. Choose a shorter period.")
        return self.in_worker(partial(show_table, self._catalogue.whole(rows), view))

    def runs(self, job_id: str) -> pl.DataFrame:
        """The job's runs in order. Someone else's job is one that does not exist."""
        rows = self._catalogue.rows_of(self._is_visible & has_id(job_id), lambda bounds: bounds.may_have(job_id))
        found = self._catalogue.listed(rows).with_columns(row=rows).sort("submit", "start", nulls_last=True)
        if (own := found.filter(job_id=job_id)).is_empty():
            # An array's own number is also the raw id of one of its tasks.
            if found.filter(c("job_id").str.extract("^([0-9]+)[_+]") == job_id)["job_id"].n_unique() > 1:
                raise SeveralPartsError(f"job {job_id} has several parts. Name one, as in {found['job_id'][0]}.")
            own = found
        if own.is_empty():
            is_damaged = any("damaged" in notice.text for notice in self._catalogue.notices)
            raise NotFoundError(_NO_SUCH_JOB + " A file of the store is damaged, so the job may be lost." * is_damaged)
        # A requeued job that waits again has nothing to show yet.
        return started if (started := own.drop_nulls("run_s")).height else own

    def study(self, runs: pl.DataFrame, run: int | None, view: Callable[[JobStudy], T], longest_read_s: float = 0) -> T:
        """`view` of one of the `runs`, counted from 1, or of the last."""
        return self.in_worker(partial(show_study, self._run(runs, run), view, longest_read_s))

    def samples(self, runs: pl.DataFrame, run: int | None, window: SpanMs, uuids: Sequence[str]) -> dict[str, Any]:
        return self.in_worker(partial(read_samples, self._run(runs, run), window, uuids))

    def usage(self, by: UsageKey, where: Filter) -> Usage:
        """Of the jobs that the viewer may see, over whole days."""
        where = self._with_children(where)
        days = self._catalogue.days.lazy().filter(self._is_visible & owned(where)).collect()
        return usage.usage_of(self._catalogue, days, by, where, self.notices())

    def trend(self, where: Filter) -> pl.DataFrame:
        days = self._catalogue.days.lazy().filter(self._is_visible & owned(self._with_children(where)))
        return over_time(days, usage.span_of(self._catalogue, where))

    def findings(self, where: Filter) -> pl.DataFrame:
        wanted = self._is_visible & owned(self._with_children(where))
        return usage.findings_in(self._catalogue, wanted, usage.span_of(self._catalogue, where))

    def sees_all_of(self, kind: Owner, name: str) -> bool:
        return self.viewer.is_operator or (name == self.viewer.user if kind == "user" else name in self.accounts)

    def usage_of(self, kind: Owner, name: str, period: Filter) -> Usage:
        """A user's by account, or an account's by user. One whose jobs may not be seen does not exist."""
        where = replace(period, users=(name,)) if kind == "user" else replace(period, accounts=(name,))
        found = self.usage("account" if kind == "user" else "user", where)
        is_own = name == self.viewer.user if kind == "user" else name in self.accounts
        if not (found.rows.height or is_own or self.jobs(Search(replace(where, since=None, until=None)), 0, 1).total):
            raise NotFoundError(f"there is no such {kind} among the jobs that you may see.")
        return usage.with_worst_jobs(found, lambda search, count: self.jobs(search, 0, count).rows)

    def statement(self, kind: Owner, name: str, period: Filter) -> str:
        found = self.usage_of(kind, name, period)
        if not self.sees_all_of(kind, name):
            raise NotFoundError(f"a statement needs all of the {kind}'s jobs, and you may see only some.")
        if found.rows.is_empty():
            raise NotFoundError("there is no statement for this period, because it has no jobs.")
        has_children = kind == "account" and found.totals.rows.filter("is_current")["account"].n_unique() > 1
        groups = ["account", "user"] if has_children else [found.by]
        return self.in_worker(partial(statement_page, found, name, pl.lit(True), groups))

    def cluster_trend(self, since: datetime | None, until: datetime | None) -> Trend:
        """Sums over everyone. They name nobody and take no filter, so all may see them."""
        span = usage.span_of(self._catalogue, Filter(since, until))
        notices = (*self.notices(), *usage.gaps_in(self._catalogue, span))
        return Trend(over_time(self._catalogue.days.lazy(), span), span, notices)

    def period(self) -> tuple[datetime, datetime]:
        """The history's first and last moments."""
        first, last = self._catalogue.span
        return datetime.fromtimestamp(first, UTC), datetime.fromtimestamp(last, UTC)

    def report(self, since: datetime | None, until: datetime | None) -> Task | None:
        """The latest report of a period since the last import, however it has fared."""
        where, stamp = Filter(since, until, cluster_name=self.cluster_name or None), self._state.indexer.stamp
        return next((task for task in self.tasks("report") if (task.where, task.stamp) == (where, stamp)), None)

    def start_report(self, since: datetime | None, until: datetime | None) -> Task:
        if (known := self.report(since, until)) and known.state not in ("failed", "cancelled"):
            return known
        where = Filter(since, until, cluster_name=self.cluster_name or None)
        task = Task("report", self.viewer.user, where, stamp=self._state.indexer.stamp)
        return self._state.tasks.submit(task, report_of(self._state.store, where))

    def whatif(self, scenarios: Sequence[Mapping[str, Any]], since: datetime | None, until: datetime | None) -> Task:
        self._need_operator()
        where = Filter(since, until, cluster_name=self.cluster_name or None)
        work = whatif_of(self._state.store, where, scenarios, self._state.tasks.folder)
        return self._state.tasks.submit(Task("whatif", self.viewer.user, where, scenarios), work)

    def tasks(self, kind: Kind | None = None) -> list[Task]:
        self._need_operator()
        return [task for task in self._state.tasks.all() if kind in (task.kind, None)]

    def task(self, task_id: str, kind: Kind | None = None) -> Task:
        if not (found := [task for task in self.tasks(kind) if task.id == task_id]):
            raise NotFoundError("there is no such run. The portal keeps the latest until it is restarted.")
        return found[0]

    def cancel(self, task: Task) -> None:
        self._need_operator()
        self._state.tasks.cancel(task)

    def result(self, task: Task, view: Callable[[Any], T]) -> T:
        self._need_operator()
        if task.state != "done":
            raise NotFoundError(f"this run has no result: it is {task.state}.")
        return self.in_worker(partial(show_result, self._state.tasks.result(task), view))

    def in_worker(self, work: Callable[[], T]) -> T:
        return self._state.workers.call(self.viewer.user, work)

    @cached_property
    def _is_visible(self) -> pl.Expr:
        """Conditions look names up among those that are loaded. Each begins with this one, which waits for that."""
        _ = self._catalogue
        if self.viewer.is_operator:
            return pl.lit(True)
        is_own = among("user", [self.viewer.user])
        return is_own | among("account", self.accounts) if self.accounts else is_own

    @cached_property
    def _catalogue(self) -> Catalogue:
        if (found := self._state.catalogues().get(self.cluster_name)) is None:
            raise BusyError("the portal is reading this cluster's jobs for the first time.")
        return found

    @cached_property
    def _present(self) -> Present:
        if (found := self._state.presents.get(self.cluster_name)) is None:
            raise BusyError("the portal has not read this cluster's nodes yet.")
        return found.at(datetime.now(UTC))

    def _need_operator(self) -> None:
        if not self.viewer.is_operator:
            raise ForbiddenError("this is for the cluster's operators.")

    def _with_children(self, where: Filter) -> Filter:
        return with_child_accounts(where, self._outline.parents) if where.accounts else where

    def _found(self, search: Search, offset: int, limit: int) -> tuple[pl.Series, int]:
        if offset + limit > MOST_ROWS:
            raise InputError(f"a list reaches only its first {MOST_ROWS:,} jobs. Choose a shorter period.")
        search = replace(search, where=self._with_children(search.where))
        rows, total = self._catalogue.first_rows(self._is_visible, search, offset + limit)
        return rows[offset:], total

    def _run(self, runs: pl.DataFrame, run: int | None) -> Run:
        """The run, with the jobs of others that could own its samples or hold its node's GPUs. No view gets those."""
        if run is not None and not 1 <= run <= runs.height:
            raise InputError(f"there is no run {run}: the job has run {runs.height} time{'s' * (runs.height > 1)}.")
        job, catalogue = runs.row(run - 1 if run else -1, named=True), self._catalogue
        begin, end = (round(job[edge].timestamp()) if job[edge] else None for edge in ("start", "end"))
        overlaps = (c("start") <= (end or NEVER)) & (c("left") >= (begin or NEVER))
        was_there = partial(Bounds.meets, since=begin or NEVER, until=end)
        has_same_id = pl.any_horizontal(has_id(own) for own in {job["job_id"], job["job_id_raw"]} - {None})
        is_beside = c("gpus") > 0
        if (job["nodes"] or 1) == 1:
            is_beside &= (c("nodes") > 1) | among("node_list", [job["node_list"]])
        beside = catalogue.rows_of(overlaps & (has_same_id | is_beside), was_there)
        near = catalogue.listed(beside.filter(beside != job["row"])).drop("gpu_busy_pct")
        rivals = [
            other.listed(other.rows_of(overlaps & has_same_id, was_there))
            .with_columns(cluster=pl.lit(name))
            .select(MATCHED_BY)
            for name, other in self._state.catalogues().items()
            if name != self.cluster_name
        ]
        witnesses = catalogue.index.witnesses.join(near, on=["job_id", "start"], how="anti")
        history = History(
            pl.concat([conform(near), witnesses]),
            traits=self.traits,
            stores=self._outline.history.stores,
            other_jobs=pl.concat(rivals) if rivals else None,
        )
        rows = catalogue.whole(pl.Series([job["row"]], dtype=pl.UInt32))
        return Run(self.viewer, rows, history, self._outline.cluster_around(job["node_list"]), catalogue.models)
