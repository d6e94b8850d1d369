"""What each day's jobs and measurements are like, so that only the parts of the index that they touch are remade."""

import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import polars as pl

from fallow import __version__
from fallow.analysis.findings.facts import needed_to_judge
from fallow.analysis.usage.totals import ENTERED, LEFT
from fallow.model.jobs.history import History
from fallow.model.jobs.runs import merge_runs
from fallow.model.jobs.table import BEGAN, RUNAWAY, SCHEMA, STOPPED, UNFINISHED
from fallow.model.notices import Notice
from fallow.model.units import DAY
from fallow.portal.index.outline import Outline, stamp_of
from fallow.store.damage import on_damage
from fallow.store.job_files import MONTH
from fallow.store.parquet import read_sound

T = TypeVar("T")
c = pl.col
# Jobs without any time count as of day 0.
DAY_OF_JOB = (ENTERED // DAY * DAY).fill_null(0)
_LONGEST_S = 31 * DAY
# An unfinished job's record may be older than its samples.
_MAY_RUN_UNTIL = pl.when(UNFINISHED).then(BEGAN + pl.min_horizontal("time_limit_s", _LONGEST_S) + DAY)
_RAN_UNTIL = pl.when(~RUNAWAY).then(STOPPED)


@dataclass(frozen=True)
class Survey:
    """`days` has a row for each `day` of submission.

    `witnesses` are a few jobs that show what the whole log records, such as whether it marks time-outs.
    """

    days: pl.DataFrame
    witnesses: pl.DataFrame
    notices: tuple[Notice, ...]

    @property
    def shown(self) -> list[str]:
        """What the witnesses show, whichever jobs they are."""
        kinds = pl.when(c("gpu_busy_peak_pct") > 0).then(pl.struct("partition", "gpu_type"))
        sizes = pl.when(c("gpu_memory_total_mib").is_not_null()).then(pl.struct("gpu_type", "gpu_memory_total_mib"))
        marks = c("state").eq_missing("TIMEOUT").any(), c("job_id_raw").is_not_null().any()
        return sorted({repr(row) for row in self.witnesses.select(*marks, kinds=kinds, sizes=sizes).rows()})


def name_for(*inputs: object) -> str:
    return sha256(repr((__version__, pl.__version__, inputs)).encode()).hexdigest()[:24]


def cached(path: Path, make: Callable[[], T]) -> T:
    """The cache is closed to other users, so its pickles are our own."""
    with suppress(OSError, EOFError, pickle.UnpicklingError, pl.exceptions.PolarsError):
        found: T = pickle.loads(path.read_bytes())
        return found
    made = make()
    path.with_suffix(".new").write_bytes(pickle.dumps(made))
    path.with_suffix(".new").replace(path)
    return made


def read_month(outline: Outline, month: str, recent: pl.DataFrame, wanted: pl.Expr | None = None) -> pl.DataFrame:
    """The jobs submitted in a month, with what Slurm has said of them since the last import."""
    files, news = outline.files.get(month, ()), recent.filter(MONTH.eq(month))
    if news.is_empty() and len(files) == 1:
        return read_sound(files, SCHEMA, wanted)
    # A record that is not wanted may be the one that replaces an older, wanted one.
    needed = None if wanted is None else wanted | c("job_id").is_in(news["job_id"].implode())
    jobs = merge_runs(pl.concat([read_sound(files, SCHEMA, needed), news]))
    return jobs if wanted is None else jobs.filter(wanted)


def survey_jobs(outline: Outline, recent: pl.DataFrame, cache: Path, used: set[str]) -> Survey:
    """Adds the names of the cache's files that it needs to `used`."""
    surveys = [_surveyed(History().jobs, "")]
    for month in sorted({*outline.files, *recent.select(MONTH.unique()).to_series()}):
        news = recent.filter(MONTH.eq(month)).hash_rows().sum()
        used.add(name := name_for("survey", stamp_of(outline.files.get(month, ())), month, news))

        def survey(month: str = month) -> Survey:
            notices = list[Notice]()
            with on_damage(notices.append):
                return _surveyed(read_month(outline, month, recent), month, notices)

        surveys.append(cached(cache / f"{name}.pickle", survey))
    return Survey(
        pl.concat(own.days for own in surveys).sort("day"),
        _witnesses(pl.concat(own.witnesses for own in surveys)),
        tuple(notice for own in surveys for notice in own.notices),
    )


def _surveyed(jobs: pl.DataFrame, month: str, notices: Iterable[Notice] = ()) -> Survey:
    # A running job's time grows at each look, which says nothing of the days that have passed.
    settled = jobs.with_columns(pl.when(~UNFINISHED).then(c("run_s", "cpu_time_s", "priority")))
    days = (
        jobs.with_columns(digest=settled.hash_rows())
        .group_by(day=DAY_OF_JOB)
        .agg(
            pl.sum("digest"),
            jobs=pl.len(),
            left=LEFT.max(),
            ran_until=pl.max_horizontal(_RAN_UNTIL, ENTERED).max(),
            measured_until=pl.max_horizontal(_RAN_UNTIL, _MAY_RUN_UNTIL, c("end").dt.epoch("s")).max(),
        )
    )
    return Survey(days.with_columns(month=pl.lit(month)), _witnesses(jobs), tuple(notices))


def _witnesses(jobs: pl.DataFrame) -> pl.DataFrame:
    # A copy, because a filtered frame keeps all of the month's text alive.
    return pl.DataFrame(jobs.filter(needed_to_judge(pl.repeat(False, pl.len()))).to_dict(as_series=False), SCHEMA)


def survey_measurements(stores: Iterable[Path]) -> Counter[str]:
    """For each day, a number that changes when any of its summaries or periods does."""
    stamps = Counter[str]()
    for folder in (
        home for store in stores for name in ("summaries", "periods") for home in store.glob(f"nodes/*/{name}")
    ):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    stamps[entry.name[:10]] += entry.stat().st_ctime_ns
    return stamps
