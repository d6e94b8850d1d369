"""Usage and findings over a period, from the sums of each day."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from zoneinfo import ZoneInfo

import polars as pl

from fallow.analysis.cluster.scoping import gap_warning
from fallow.analysis.findings.base import offers_of
from fallow.analysis.findings.rules import RULES
from fallow.analysis.usage.days import rows_of_periods
from fallow.analysis.usage.periods import Periods
from fallow.analysis.usage.result import Usage
from fallow.analysis.usage.totals import WORST_JOBS, Totals
from fallow.api.usage import NOT_COMPARED, as_usage
from fallow.model.jobs.coverage import Span, clipped, union
from fallow.model.notices import Notice
from fallow.model.options import Filter, UsageKey
from fallow.model.units import DAY
from fallow.portal.catalogue import Catalogue
from fallow.portal.listing import Search

_LOST_STATES = ("FAILED", "OUT_OF_MEMORY", "TIMEOUT", "DEADLINE", "NODE_FAIL", "BOOT_FAIL")
_NOT_OVER = Notice(
    "note", "A period is compared with the one before only if it has a start, has ended, and is covered whole."
)
c = pl.col


def span_of(catalogue: Catalogue, where: Filter) -> Span:
    """The filter's period, widened to whole days in UTC. Where it is open or reaches further, the history's edge."""
    first, last = catalogue.span
    since, until = where.seconds
    begin = int(first if since is None else max(since, 0)) // DAY * DAY
    end = last if until is None else math.ceil(until / DAY) * DAY
    return begin, max(begin + 1, min(end, last) if begin < last else max(end, round(time.time()) * (until is None)))


def gaps_in(catalogue: Catalogue, span: Span) -> Iterator[Notice]:
    return gap_warning(clipped(catalogue.covers, *span), "The totals lack the jobs of that time.")


def usage_of(catalogue: Catalogue, days: pl.DataFrame, by: UsageKey, where: Filter, notices: Iterable[Notice]) -> Usage:
    """`days` are the rows of the catalogue that count."""
    span, outline = span_of(catalogue, where), catalogue.index.outline
    periods = Periods.of(span, catalogue.covers, ZoneInfo("UTC"))
    # The sums cannot be cut within a day, so part of a day has no like to be compared with.
    periods = periods if where.since and not span[1] % DAY else replace(periods, previous=None)
    rows, (first, last) = rows_of_periods(days, periods), catalogue.span
    if by != "month" and (covers := catalogue.covers) and not periods.is_whole(span):
        # The rest of the history's first and last days is not missing: it is outside the history.
        edges = (first // DAY * DAY, covers[0][1]), (covers[-1][0], max(last, covers[-1][1]))
        periods = replace(periods, covers=union([*covers, *edges], estimated=False), previous=None)
        rows = rows.filter("is_current")
    totals = Totals(
        rows, pl.DataFrame(), (first if first // DAY == span[0] // DAY and first < span[1] else span[0], span[1])
    )
    found = as_usage(totals, by, periods, where, replace(outline.history, notices=()), outline.parents, notices)
    notices = tuple(_NOT_OVER if own == NOT_COMPARED else own for own in found.notices)
    # Summing days leaves noise in the last digits.
    return replace(found, rows=found.rows.with_columns(pl.selectors.float().round_sig_figs(12)), notices=notices)


def with_worst_jobs(usage: Usage, first: Callable[[Search, int], pl.DataFrame]) -> Usage:
    """Adds the jobs that wasted most, or if nothing measured any, the largest that failed. Their hours are whole."""
    where = replace(usage.filter, since=usage.since, until=usage.until)
    key, states = ("wasted_gpu_hours", ()) if usage.rows["wasted_gpu_hours"].count() else ("gpu_hours", _LOST_STATES)
    worst = first(Search(where, states=states, sort=f"-{key}"), WORST_JOBS).filter(c(key) > 0)
    return replace(usage, totals=replace(usage.totals, worst_jobs=worst))


def findings_in(catalogue: Catalogue, wanted: pl.Expr, span: Span) -> pl.DataFrame:
    """Each rule's jobs among those that were there in the span, and all their hours at stake. The largest is first."""
    is_there = (c("entered") < math.ceil(span[1] / DAY)) & (c("left") >= span[0] // DAY)
    sums = catalogue.findings.lazy().filter(wanted, is_there).group_by("rule").agg(pl.sum("jobs", "hours"))
    offers = offers_of(catalogue.index.outline.kinds_of_node)
    rules = [(rule.name, rule.title, rule.remedy_at(offers), rule.counts_cores) for rule in RULES]
    found = pl.DataFrame(rules, ["rule", "title", "remedy", "counts_cores"], orient="row").join(
        sums.cast({"rule": pl.String}).collect(), on="rule", maintain_order="left"
    )
    found = found.with_columns(gpu_hours=c("hours") * ~c("counts_cores"), core_hours=c("hours") * c("counts_cores"))
    return found.drop("hours", "counts_cores").sort("gpu_hours", "core_hours", descending=True, maintain_order=True)
