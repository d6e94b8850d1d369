"""The period of a page, and the links to others."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from dateutil.relativedelta import relativedelta

from fallow.model.options import Filter
from fallow.web.visits import Visit

DEFAULT_DAYS = 30


def with_default(visit: Visit, where: Filter) -> Filter:
    """Without a period, a page shows the history's last 30 days."""
    if where.since or where.until:
        return where
    return replace(
        where, since=max(_midnight(visit.queries.period()[0]), _last_day(visit) - timedelta(days=DEFAULT_DAYS - 1))
    )


def presets(visit: Visit) -> dict[str, dict[str, str]]:
    """Each label's parameters. They are dates, so that a link that is sent keeps its meaning."""
    last = _last_day(visit)
    month, week = last.replace(day=1), last - timedelta(days=last.weekday())
    before = month - relativedelta(months=1)
    # An old log's periods count back from its end.
    the = "Last" if datetime.now(UTC) - last < timedelta(days=3) else "The log’s last"
    periods = {
        f"{the} 7 days": (last - timedelta(days=6), None),
        f"{the} {DEFAULT_DAYS} days": (last - timedelta(days=DEFAULT_DAYS - 1), None),
        f"{the} whole week": (week - timedelta(days=7), week),
        f"{before:%B %Y}": (before, month),
        f"{the} 12 months": (month - relativedelta(months=11), None),
    }
    # Periods that reach back before the history would all be the same.
    first = _midnight(visit.queries.period()[0])
    periods = {label: edges for label, edges in periods.items() if edges[0] >= first} | {"All": (first, None)}
    return {label: {"since": day(since), "until": day(until)} for label, (since, until) in periods.items()}


def day(moment: datetime | None) -> str:
    return moment.date().isoformat() if moment else ""


def _last_day(visit: Visit) -> datetime:
    return _midnight(visit.queries.period()[1] - timedelta(seconds=1))


def _midnight(moment: datetime) -> datetime:
    return moment.replace(hour=0, minute=0, second=0, microsecond=0)
