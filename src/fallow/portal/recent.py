"""The jobs that Slurm has and the store lacks, because they are newer than its last import."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import polars as pl

from fallow.ingest.live import ask_for_jobs, ask_for_period
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import History
from fallow.model.jobs.runs import merge_runs
from fallow.model.jobs.table import SCHEMA, UNFINISHED, conform
from fallow.present.slurm import QueuedJob

FURTHEST_BACK, _KEPT = timedelta(days=7), timedelta(days=31)
# The controller may tell the database of a job's end this much later.
_LATE = timedelta(minutes=10)
_QUEUED = ("job_id", "job_id_raw", "user", "account", "partition", "name", "state", "submit", "gpus")
c = pl.col


@dataclass(frozen=True)
class Recent:
    """The accounting database's runs in `span`."""

    jobs: pl.DataFrame = field(default_factory=lambda: History().jobs)
    span: Span | None = None

    def renewed(self, stored_until: int | None, now: datetime) -> "Recent":
        """Asks sacct for what has happened since the last look, and forgets what the store has. Raises FallowError."""
        stored = datetime.fromtimestamp(stored_until or 0, UTC)
        asked = datetime.fromtimestamp(self.span[1], UTC) if self.span else min(stored, now)
        since = max(asked - _LATE, now - FURTHEST_BACK)
        news = ask_for_period(since, now).jobs
        # A job that is no longer listed was held, or its end reached the database late.
        gone = self.jobs.filter(UNFINISHED).join(news, on="job_id_raw", how="anti")["job_id_raw"].drop_nulls().unique()
        late = [ask_for_jobs(gone.sort().to_list()).jobs.filter(~UNFINISHED)] if len(gone) else []
        jobs = merge_runs(pl.concat([self.jobs.filter(~UNFINISHED), news, *late]))
        kept = max(stored - 2 * _LATE, now - _KEPT)
        begin = self.span[0] if self.span and since <= asked else since.timestamp()
        span = round(max(begin, kept.timestamp())), round(now.timestamp())
        return Recent(jobs.filter((c("end") >= kept).fill_null(True)), span)

    def with_queue(self, queue: Sequence[QueuedJob], now: datetime) -> pl.DataFrame:
        """Its runs, and the queue's jobs that are not among them, or have started since."""
        states = {(raw, submit): state for raw, submit, state in self.jobs["job_id_raw", "submit", "state"].rows()}
        missing = [
            job
            for job in queue
            if (state := states.get((job.job_id_raw, job.submit))) is None or state == "PENDING" != job.state
        ]
        columns = {
            **{name: [getattr(job, name) for job in missing] for name in _QUEUED},
            "start": [None if job.state == "PENDING" else job.since for job in missing],
            "nodes": [len(job.nodes) or None for job in missing],
            "node_list": [",".join(job.nodes) or None for job in missing],
        }
        rows = conform(pl.DataFrame(columns, {name: SCHEMA[name] for name in columns}))
        rows = rows.with_columns(run_s=(now - c("start")).dt.total_seconds().clip(lower_bound=0))
        return pl.concat([self.jobs.join(rows, on=["job_id_raw", "submit"], how="anti"), rows])
