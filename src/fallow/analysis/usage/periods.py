"""The period that was asked for, the one before it, and their months."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta

from fallow.model.jobs.coverage import Span, seconds_in
from fallow.model.timeline import ALWAYS

# Totals are compared only between periods of which the log covers this much.
_WHOLE = 0.98


@dataclass(frozen=True)
class Periods:
    """`current` is open at an end that was not given. `covers` are the spans in which the log holds every job."""

    current: Span
    previous: Span | None
    covers: tuple[Span, ...]
    zone: ZoneInfo

    @staticmethod
    def of(current: Span, covers: tuple[Span, ...], zone: ZoneInfo) -> "Periods":
        """The period before is as long as the current one, or as many months if that is made of whole months."""
        since, until = current
        if since == ALWAYS[0] or not since < until < ALWAYS[1]:
            return Periods(current, None, covers, zone)
        first, last = _month_start(since, zone), _month_start(until, zone)
        is_of_months = (first.timestamp(), last.timestamp()) == (since, until)
        before = int((first - relativedelta(last, first)).timestamp()) if is_of_months else max(0, 2 * since - until)
        return Periods(current, (before, since), covers, zone)

    def closed(self, edges: Span | None) -> Span | None:
        """The current period, with these edges where it is open."""
        since, until = (edge if own in ALWAYS else own for own, edge in zip(self.current, edges or ALWAYS, strict=True))
        return (since, until) if ALWAYS[0] < since < until < ALWAYS[1] else None

    @property
    def missing_s(self) -> int:
        """How much of the current period the log lacks, or 0 if it is nearly whole."""
        span = self.closed((self.covers[0][0], self.covers[-1][1]) if self.covers else None)
        return 0 if span is None or self.is_whole(span) else span[1] - span[0] - seconds_in(self.covers, span)

    def windows(self, first: int) -> Iterator[tuple[Span, str]]:
        """The spans from `first` on that lie in one month and one period, each with its month's name."""
        begin = max(first, (self.previous or self.current)[0])
        while begin < self.current[1]:
            month = _month_start(begin, self.zone)
            following = int((month + relativedelta(months=1)).timestamp())
            end = min(edge for edge in (following, *self.current) if edge > begin)
            yield (begin, end), f"{month:%Y-%m}"
            begin = end

    def month(self, name: str, *, back: int = 0) -> tuple[Span, str]:
        """The span and the name of a month, or of the one so many `back`."""
        first = datetime.strptime(name, "%Y-%m").replace(tzinfo=self.zone) - relativedelta(months=back)
        return (int(first.timestamp()), int((first + relativedelta(months=1)).timestamp())), f"{first:%Y-%m}"

    def is_whole(self, span: Span, within: Span = ALWAYS) -> bool:
        """Whether the log covers nearly all of `span`, counting only the time `within` another."""
        begin, end = span[0], min(span[1], self.covers[-1][1]) if span[1] == ALWAYS[1] and self.covers else span[1]
        covered_s = seconds_in(self.covers, (max(begin, within[0]), min(end, within[1])))
        return covered_s >= _WHOLE * (end - begin)


def _month_start(moment: int, zone: ZoneInfo) -> datetime:
    return datetime.fromtimestamp(moment, zone).replace(day=1, hour=0, minute=0, second=0, fold=0)
