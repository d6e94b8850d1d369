"""Usage by group, the page of a user or an account, and its statement."""

from datetime import datetime, timedelta
from typing import Any

from fastapi import APIRouter
from starlette.responses import HTMLResponse, Response

from fallow.analysis.usage.result import Usage
from fallow.analysis.usage.totals import usage_table
from fallow.model.errors import InputError
from fallow.model.options import Filter, UsageKey
from fallow.model.units import DAY
from fallow.portal.queries import Owner
from fallow.report.render.output import as_record, frame_csv, frame_json, frame_records
from fallow.report.usage.charts import trend_charts
from fallow.report.usage.table import dates
from fallow.web.answers import as_json, download
from fallow.web.periods import day, presets, with_default
from fallow.web.visits import Chosen, ForUsers, Period, Visit

router = APIRouter()
KEYS = {
    "user": "User",
    "account": "Account",
    "partition": "Partition",
    "qos": "QOS",
    "gpu_type": "GPU type",
    "month": "Month",
}
_MOST_ROWS = 200


@router.get("/usage")
def usage(visit: ForUsers, where: Chosen, by: UsageKey = "user") -> Response:
    found = visit.queries.usage(by, with_default(visit, where))
    rows = found.rows.head(_MOST_ROWS).to_dicts()
    return visit.page("usage.html", "usage", usage=found, rows=rows, keys=KEYS, **_about_period(visit, found))


@router.get("/usage.csv")
def usage_csv(visit: ForUsers, where: Chosen, by: UsageKey = "user") -> Response:
    return download(frame_csv(visit.queries.usage(by, where).rows), "usage.csv", "text/csv")


@router.get("/api/usage")
def usage_json(visit: ForUsers, where: Chosen, by: UsageKey = "user") -> Response:
    """As `fallow usage --format json`, for the jobs that you may see, over whole days in UTC."""
    return as_json(frame_json(visit.queries.usage(by, where).rows))


@router.get("/user")
def user(visit: ForUsers, period: Period, name: str = "") -> Response:
    return _page(visit, "user", name or visit.queries.viewer.user, period)


@router.get("/account")
def account(visit: ForUsers, period: Period, name: str) -> Response:
    return _page(visit, "account", name, period)


@router.get("/api/user")
def user_json(visit: ForUsers, period: Period, name: str = "") -> Response:
    """A user's totals, trend and findings. The default is your own, for the last 30 days."""
    return as_json(_record(visit, "user", name or visit.queries.viewer.user, period))


@router.get("/api/account")
def account_json(visit: ForUsers, period: Period, name: str) -> Response:
    """The same for an account and its children."""
    return as_json(_record(visit, "account", name, period))


@router.get("/statement")
def statement(visit: ForUsers, period: Period, user: str = "", account: str = "") -> Response:
    if bool(user) == bool(account):
        raise InputError("a statement is for one user or one account.")
    return HTMLResponse(
        visit.queries.statement("user" if user else "account", user or account, with_default(visit, period))
    )


def _total(found: Usage) -> dict[str, Any] | None:
    return usage_table(found.totals.rows, None, found.periods).row(0, named=True) if found.rows.height else None


def _page(visit: Visit, kind: Owner, name: str, period: Filter) -> Response:
    found = visit.queries.usage_of(kind, name, with_default(visit, period))
    trend = visit.queries.trend(found.filter)
    charts = trend_charts(trend)
    return visit.page(
        "owner.html",
        "mine" if (kind, name) == ("user", visit.queries.viewer.user) else "usage",
        kind=kind,
        name=name,
        is_whole=visit.queries.sees_all_of(kind, name),
        usage=found,
        total=_total(found),
        rows=found.rows.head(_MOST_ROWS).to_dicts(),
        keys=KEYS,
        trend=trend.to_dicts(),
        charts=charts,
        figures={key: figure for key, (_, figure) in charts.items()},
        findings=visit.queries.findings(found.filter).to_dicts(),
        worst=found.totals.worst_jobs.to_dicts(),
        **_about_period(visit, found),
    )


def _record(visit: Visit, kind: Owner, name: str, period: Filter) -> dict[str, Any]:
    found = visit.queries.usage_of(kind, name, with_default(visit, period))
    tables = {
        f"by_{found.by}": found.rows,
        "trend": visit.queries.trend(found.filter),
        "findings": visit.queries.findings(found.filter),
        "worst_jobs": found.totals.worst_jobs,
    }
    own = as_record(found, without=("by", "rows", "filter", "totals", "periods", "parents"))
    own |= {"name": name, "is_whole": visit.queries.sees_all_of(kind, name), "total": _total(found)}
    return own | {key: frame_records(table) for key, table in tables.items()}


def _about_period(visit: Visit, found: Usage) -> dict[str, Any]:
    return {
        "period": dates(found.totals.span, found.periods.zone),
        "previous": found.periods.previous and dates(found.periods.previous, found.periods.zone),
        "presets": presets(visit),
        "notices": visit.queries.notices(),
        "days": {"since": day(found.since), "until": day(_next_midnight(found.filter.until))},
    }


def _next_midnight(moment: datetime | None) -> datetime | None:
    return moment and moment + timedelta(seconds=-moment.timestamp() % DAY)
