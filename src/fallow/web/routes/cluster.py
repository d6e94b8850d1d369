"""The cluster's trends, for everyone, and its report, for operators."""

from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

from fastapi import APIRouter
from starlette.responses import HTMLResponse, Response

from fallow.model.options import Filter
from fallow.portal.tasks import Task
from fallow.report.render.output import as_record, frame_records
from fallow.report.render.page import render_page
from fallow.report.usage.charts import trend_charts
from fallow.report.usage.table import dates
from fallow.web.answers import as_json, download, see_other
from fallow.web.periods import day, presets, with_default
from fallow.web.routes.whatif import task_record
from fallow.web.visits import ForOperators, ForUsers, Period, Visit

router = APIRouter()


@router.get("/cluster")
def cluster(visit: ForUsers, period: Period) -> Response:
    where = with_default(visit, period)
    trend = visit.queries.cluster_trend(where.since, where.until)
    charts = trend_charts(trend.rows)
    return visit.page(
        "cluster.html",
        "cluster",
        trend=trend.rows.to_dicts(),
        period=dates(trend.span, ZoneInfo("UTC")),
        charts=charts,
        figures={key: figure for key, (_, figure) in charts.items()},
        presets=presets(visit),
        days={"since": day(where.since), "until": day(where.until)},
        notices=trend.notices,
    )


@router.get("/api/cluster")
def cluster_json(visit: ForUsers, period: Period) -> Response:
    """Everyone's jobs together, for each day, or for each month of a long period."""
    return as_json(frame_records(visit.queries.cluster_trend(period.since, period.until).rows))


@router.get("/report")
def report(visit: ForOperators, period: Period, save: bool = False) -> Response:
    # A link on another site may show a report, but must not set the portal to work.
    is_foreign = visit.request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_foreign and not visit.queries.report(*_edges(visit, period)):
        return see_other(visit.same("cluster"))
    if (task := _task(visit, period)).state != "done":
        return visit.page("task.html", "cluster", 202, task=task, title="The cluster’s report")
    if save:
        return download(visit.queries.result(task, render_page), "fallow-report.html", "text/html")
    parts = visit.parts("cluster", visit.fragment("report_lead.html", task=task))
    return HTMLResponse(visit.queries.result(task, partial(render_page, portal=parts)))


@router.post("/report")
def report_again(visit: ForOperators, period: Period) -> Response:
    visit.queries.start_report(*_edges(visit, period))
    return see_other(visit.same("report"))


@router.get("/api/report")
def report_json(visit: ForOperators, period: Period) -> Response:
    """As `fallow report --format json`. Until that is made, the status is 202 and the answer is its progress."""
    if (task := _task(visit, period)).state != "done":
        return as_json(task_record(task), 202 if task.is_open else 409)
    return as_json(visit.queries.result(task, as_record))


def _task(visit: Visit, period: Filter) -> Task:
    """One that failed or was cancelled is tried again only on request."""
    edges = _edges(visit, period)
    return visit.queries.report(*edges) or visit.queries.start_report(*edges)


def _edges(visit: Visit, period: Filter) -> tuple[datetime | None, datetime | None]:
    where = with_default(visit, period)
    return _settled(where.since), _settled(where.until)


def _settled(moment: datetime | None) -> datetime | None:
    """A time such as `7d` moves, and each look at the progress would start another report. It becomes midnight."""
    return moment.replace(hour=0, minute=0, second=0, microsecond=0) if moment and moment.microsecond else moment
