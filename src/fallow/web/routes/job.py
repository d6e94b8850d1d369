"""One job: its study, its present state and its samples."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from fallow.model.errors import InputError
from fallow.portal.errors import NotFoundError
from fallow.portal.queries import SeveralPartsError
from fallow.present.snapshot import Snapshot
from fallow.report.job.profile import profile_record
from fallow.report.job.study import job_page
from fallow.report.top import why_idle
from fallow.web.answers import as_json, see_other
from fallow.web.routes.now import STATUSES
from fallow.web.visits import ForUsers, Names, Visit

router = APIRouter()
_Ms = Annotated[int, Query(ge=0, le=2**40, description="Milliseconds from the run's start.")]


@router.get("/jobs/{job_id}")
def job(visit: ForUsers, job_id: str, run: int | None = None) -> Response:
    try:
        runs = visit.queries.runs(job_id)
    except SeveralPartsError:
        return see_other(visit.link("jobs", q=job_id))
    except NotFoundError:
        # On a cluster whose Slurm cannot be asked, only its monitors know of a new job.
        if not _present(visit, job_id).gpus:
            raise
        return visit.page("unrecorded.html", "jobs", job_id=job_id, live=_live(visit, job_id))
    row = runs.row(min(max(1, run or runs.height), runs.height) - 1, named=True)
    is_live = row["end"] is None and row["row"] == runs["row"][-1]
    live = _live(visit, row["job_id"]) if is_live else ""
    lead = visit.fragment("job_lead.html", job=row, runs=runs["start"].to_list(), run=run or runs.height, live=live)
    return HTMLResponse(visit.queries.study(runs, run, partial(job_page, portal=visit.parts("jobs", lead))))


@router.get("/job-now")
def job_now(visit: ForUsers, job_id: str) -> Response:
    """The part of a job's page that refreshes itself. For a job that is not running, or not yours, it is empty."""
    return HTMLResponse(_live(visit, job_id))


@router.get("/api/jobs/{job_id}")
def job_json(visit: ForUsers, job_id: str, run: int | None = None) -> Response:
    """As `fallow job --format json`, with the job's present state as `now`."""
    runs = visit.queries.runs(job_id)
    record, found = visit.queries.study(runs, run, profile_record), _present(visit, runs["job_id"][-1])
    now = {"job": next(iter(found.jobs), None), "gpus": found.gpus, "why_idle": why_idle(found) or None}
    return as_json(record | {"runs": runs.height, "now": now if found.jobs or found.gpus else None})


@router.get("/api/jobs/{job_id}/samples")
def samples(
    visit: ForUsers,
    job_id: str,
    since_ms: _Ms = 0,
    until_ms: _Ms | None = None,
    run: int | None = None,
    gpu: Names = (),
) -> Response:
    """The run's samples in a window, thinned to about 1,400 steps. The default is its first ten minutes."""
    runs, until_ms = visit.queries.runs(job_id), since_ms + 600_000 if until_ms is None else until_ms
    if until_ms <= since_ms:
        raise InputError("since_ms must be less than until_ms.")
    return as_json(visit.queries.samples(runs, run, (since_ms, until_ms), gpu))


def _present(visit: Visit, job_id: str) -> Snapshot:
    return visit.queries.now().only(job_id, ())


def _live(visit: Visit, job_id: str) -> Markup:
    found = _present(visit, job_id)
    queued = next((own for own in found.jobs if own.job_id == job_id), None)
    silent = visit.queries.overview().silent_nodes.intersection(queued.nodes if queued else ())
    values = {"job": queued, "why": why_idle(found), "silent": sorted(silent), "statuses": STATUSES}
    return visit.fragment("job_now.html", job_id=job_id, now=found, **values)
