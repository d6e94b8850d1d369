"""One cluster's index in memory, with the jobs that Slurm has named since it was made."""

import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
import polars as pl

from fallow.analysis.findings.rules import RULES, column
from fallow.analysis.findings.sampled import SampledRuns
from fallow.analysis.job.listing import job_table
from fallow.analysis.usage.days import sum_days
from fallow.api.measurements import measured_batches
from fallow.config import Thresholds
from fallow.model.errors import FallowError
from fallow.model.jobs.coverage import Span
from fallow.model.jobs.history import History
from fallow.model.jobs.table import ACCOUNTED_USE, by_submission, with_derived
from fallow.model.notices import Notice
from fallow.model.units import DAY, HOUR
from fallow.portal.index.building import Index, Sums, findings_by_day
from fallow.portal.index.records import RECORDED, Rows
from fallow.portal.listing import (
    FIGURES,
    NEVER,
    READ,
    Bounds,
    Search,
    bounds_of,
    coded,
    compact,
    expanded,
    first_in_order,
)
from fallow.slurm.site import Site
from fallow.store.parquet import UNREADABLE

c = pl.col
_CARRIED = (*(name for name in FIGURES if name != "gpu_hours"), "findings")


@dataclass(frozen=True)
class Part:
    """`jobs` are compact. `source` has their whole rows."""

    jobs: pl.DataFrame
    source: Path | pl.DataFrame
    sums: Sums
    made_ns: int = 0

    @staticmethod
    def read(path: Path) -> "Part":
        """A part that is damaged, as by a power cut, is removed, so that the next round makes it again."""
        try:
            sums: Sums = pickle.loads(path.with_suffix(".pickle").read_bytes())
            jobs, made_ns = compact(pl.read_parquet(path, columns=list(READ), glob=False)), path.stat().st_mtime_ns
        except (*UNREADABLE, EOFError, pickle.UnpicklingError) as error:
            path.unlink(missing_ok=True)
            raise FallowError(f"{path} was damaged, and will be made again.") from error
        return Part(jobs, path, replace(sums, days=coded(sums.days), findings=coded(sums.findings)), made_ns)

    @cached_property
    def bounds(self) -> Bounds:
        return bounds_of(self.jobs)


@dataclass(frozen=True)
class Catalogue:
    """`covers` are the spans in which the sums have every job. The last of `parts` has the jobs not yet indexed."""

    index: Index
    parts: tuple[Part, ...]
    covers: tuple[Span, ...]

    @staticmethod
    def of(index: Index, loaded: Iterable[Part], covers: tuple[Span, ...]) -> "Catalogue":
        known = {(part.source, part.made_ns): part for part in loaded if isinstance(part.source, Path)}
        parts = (known.get((path, path.stat().st_mtime_ns)) or Part.read(path) for path in index.parts)
        return Catalogue(index, (*parts, _unindexed(History().jobs)), covers)

    @cached_property
    def jobs(self) -> pl.DataFrame:
        """Filter it, but take rows with `listed` or `whole`: a gather would copy all of its pieces into one."""
        return pl.concat((part.jobs for part in self.parts), rechunk=False)

    @cached_property
    def days(self) -> pl.DataFrame:
        return pl.concat((part.sums.days for part in self.parts), rechunk=False)

    @cached_property
    def findings(self) -> pl.DataFrame:
        return pl.concat((part.sums.findings for part in self.parts), rechunk=False)

    @cached_property
    def span(self) -> Span:
        """From the first day to the last moment. A log that does not state its period has jobs outside its covers."""
        first, last = self.days.select(pl.min("day"), last=pl.max("day") + DAY).row(0)
        now = round(time.time())
        first, last = (now, now + 1) if first is None else (first, min(last, max(now, last - DAY + 1)))
        if self.covers and not self.index.outline.history.estimated_covers:
            return max(first, self.covers[0][0]), self.covers[-1][1]
        return first, last

    @cached_property
    def models(self) -> pl.DataFrame:
        return pl.concat(part.sums.models for part in self.parts).unique()

    @cached_property
    def notices(self) -> tuple[Notice, ...]:
        found = (notice for part in self.parts for notice in part.sums.notices)
        every = (*self.index.outline.history.notices, *self.index.notices, *found)
        return tuple(dict.fromkeys(notice for notice in every if notice.level == "warning"))

    def rows_of(self, wanted: pl.Expr, may_have: Callable[[Bounds], bool] = lambda _: True) -> pl.Series:
        jobs, rows = self._narrowed(may_have)
        return rows(jobs.select((wanted & ~c("is_stale")).arg_true()).to_series())

    def first_rows(self, wanted: pl.Expr, search: Search, count: int) -> tuple[pl.Series, int]:
        """The first `count` rows that are wanted and match, in the search's order, and how many there are in all."""
        jobs, rows = self._narrowed(lambda bounds: bounds.meets(*search.where.seconds))
        found, total = first_in_order(jobs, wanted & search.condition(), search.sort, count)
        return rows(found), total

    def listed(self, rows: pl.Series) -> pl.DataFrame:
        pieces = [part.jobs[own] for part, own in self._by_part(rows)]
        return expanded(pl.concat(pieces)[rows.rank("ordinal") - 1])

    def whole(self, rows: pl.Series) -> Rows:
        pieces: list[tuple[Path, pl.Series] | pl.DataFrame] = [
            (part.source, own) if isinstance(part.source, Path) else part.source[own]
            for part, own in self._by_part(rows)
        ]
        return Rows(pieces, rows.rank("ordinal") - 1)

    def with_recent(self, recent: pl.DataFrame) -> "Catalogue":
        """Slurm's latest records replace those of unfinished jobs, and keep their figures until the index is remade."""
        fresh, parts, known = _unindexed(by_submission(recent)), list(self.parts[:-1]), []
        oldest = fresh.bounds.first_entered if fresh.jobs.height else None
        for nth, part in enumerate(parts):
            if oldest is not None and part.bounds.last_entered >= oldest:
                same = _same_runs(part.jobs, fresh.jobs)
                stale = pl.int_range(pl.len(), dtype=pl.UInt32).is_in(same.filter(left=NEVER)["row"].implode())
                parts[nth] = replace(part, jobs=coded(part.jobs.with_columns(is_stale=stale)))
                known.append(same)
        if known:
            found = pl.concat(known).sort("left").unique("new", keep="first")
            jobs = fresh.jobs.with_row_index("new").join(found, on="new", how="left", maintain_order="left")
            figures = (pl.coalesce(f"{name}_right", name).alias(name) for name in _CARRIED)
            jobs = jobs.with_columns(*figures, is_stale=c("left_right").ne(NEVER).fill_null(False))
            fresh = replace(fresh, jobs=coded(jobs.select(fresh.jobs.columns)))
        return replace(self, parts=(*parts, fresh))

    def _narrowed(self, may_have: Callable[[Bounds], bool]) -> tuple[pl.DataFrame, Callable[[pl.Series], pl.Series]]:
        """The parts that may have a wanted row, and what turns their rows into the catalogue's."""
        kept = [nth for nth, part in enumerate(self.parts) if part is self.parts[-1] or may_have(part.bounds)]
        starts = np.cumsum([0, *(part.jobs.height for part in self.parts)])[kept]
        own = np.cumsum([0, *(self.parts[nth].jobs.height for nth in kept)])

        def rows(found: pl.Series) -> pl.Series:
            places = found.to_numpy()
            return pl.Series(places + (starts - own[:-1])[np.searchsorted(own, places, "right") - 1], dtype=pl.UInt32)

        is_all = len(kept) == len(self.parts)
        return self.jobs if is_all else pl.concat((self.parts[nth].jobs for nth in kept), rechunk=False), rows

    def _by_part(self, rows: pl.Series) -> Iterator[tuple[Part, pl.Series]]:
        """Each part that has some of the rows, with their places in it in rising order. The last part always comes."""
        rows, starts = rows.sort(), [0, *accumulate(part.jobs.height for part in self.parts)]
        cuts: Sequence[int] = rows.search_sorted(pl.Series(starts, dtype=rows.dtype), "left").to_list()
        for nth, part in enumerate(self.parts):
            if cuts[nth] < cuts[nth + 1] or part is self.parts[-1]:
                yield part, rows[cuts[nth] : cuts[nth + 1]] - starts[nth]


def _same_runs(jobs: pl.DataFrame, fresh: pl.DataFrame) -> pl.DataFrame:
    """Pairs of a `row` of `jobs` and a `new` one. A waiting array keeps only its raw id as tasks start."""
    old = jobs.lazy().with_row_index("row")
    new = fresh.lazy().select("job_id", "job_id_raw", "submit").with_row_index("new")
    pairs = (
        old.join(new, on=[name, "submit"]).select("row", "new", "left", *_CARRIED) for name in ("job_id", "job_id_raw")
    )
    return pl.concat(pairs).collect()


def _unindexed(jobs: pl.DataFrame) -> Part:
    empty, sums = _nothing()
    table = with_derived(jobs).with_columns(
        c(*ACCOUNTED_USE).name.prefix(RECORDED), gpu_hours=(c("gpus") * c("run_s") / HOUR).round(4)
    )
    table = pl.concat([empty, table], how="diagonal_relaxed")
    return Part(compact(table), table, sums)


@cache
def _nothing() -> tuple[pl.DataFrame, Sums]:
    """The job table and the sums without a row, for their columns."""
    jobs, limits, verdicts = History().jobs, Thresholds(), [column(rule) for rule in RULES]
    measured = SampledRuns.of(measured_batches((), jobs, None), limits)
    table = job_table(History(), measured, pl.lit(True), limits, verdicts)
    days = sum_days(jobs, [], None, (0, 1), None, Site())
    return table.drop(verdicts), Sums(coded(days), coded(findings_by_day(table)), measured.models, ())
