"""The list of jobs."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import Response

from fallow.analysis.findings.rules import RULES
from fallow.portal.listing import Search
from fallow.portal.queries import MOST_ROWS
from fallow.report.render.output import frame_csv, frame_json
from fallow.web.answers import as_json, download
from fallow.web.visits import Chosen, ForUsers, Names, names

router = APIRouter()
PAGE, LARGEST_PAGE = 50, 1000
_STATES = (
    "RUNNING",
    "PENDING",
    "COMPLETED",
    "FAILED",
    "TIMEOUT",
    "CANCELLED",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "NODE_FAIL",
)
_Offset = Annotated[int, Query(ge=0)]
_Limit = Annotated[int, Query(ge=1, le=LARGEST_PAGE)]


async def _search(
    where: Chosen,
    q: Annotated[str, Query(max_length=200, description="Ids, or parts of a name, a user or an account.")] = "",
    state: Names = (),
    gpu_type: Names = (),
    finding: str = "",
    sort: str = "",
) -> Search:
    key = "-wasted_gpu_hours" if sort == "wasted" else sort or "-submit"
    return Search(where, q.strip(), names(state), names(gpu_type), finding, key)


Searched = Annotated[Search, Depends(_search)]


@router.get("/jobs")
def jobs(visit: ForUsers, search: Searched, offset: _Offset = 0, limit: _Limit = PAGE) -> Response:
    # The newest jobs are those that wait, and have nothing to show yet.
    search = search if visit.request.query_params.get("sort") else replace(search, sort="-start")
    found, now = visit.queries.jobs(search, offset, limit), visit.queries.now()
    rows = found.rows.to_dicts()
    unfinished = {row["job_id"] for row in rows if not row["end"]}
    live = {job.job_id: job for job in now.jobs if job.job_id in unfinished}
    values = {
        "total": found.total,
        "offset": offset,
        "limit": limit,
        "most": MOST_ROWS,
        "sort": search.sort,
        "time": now.time,
    }
    titles = {rule.name: rule.title for rule in RULES}
    notices = visit.queries.notices()
    return visit.page(
        "jobs.html", "jobs", 200, jobs=rows, live=live, states=_STATES, titles=titles, notices=notices, **values
    )


@router.get("/api/jobs")
def jobs_json(visit: ForUsers, search: Searched, offset: _Offset = 0, limit: _Limit = 100) -> Response:
    """One page of the jobs that you may see. The header X-Total-Count says how many match."""
    found = visit.queries.jobs(search, offset, limit)
    response = as_json(frame_json(found.rows))
    response.headers["x-total-count"] = str(found.total)
    return response


@router.get("/jobs.csv")
def jobs_csv(visit: ForUsers, search: Searched) -> Response:
    return download(visit.queries.export(search, None, frame_csv), "jobs.csv", "text/csv")


@router.get("/api/jobs.json")
def jobs_export(visit: ForUsers, search: Searched) -> Response:
    """All that match, with every column of `fallow jobs`."""
    return as_json(visit.queries.export(search, None, frame_json))
