"""What the commands ask when the store is closed to their user. The gate lets in only MUNGE's credentials here."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import polars as pl
from fastapi import APIRouter, Query
from starlette.responses import Response

from fallow.analysis.job.study import JobStudy
from fallow.analysis.usage.result import Usage
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.model.options import UsageKey
from fallow.model.units import HOUR
from fallow.report.job.profile import profile_record
from fallow.report.job.study import finding_table, job_page, job_summary
from fallow.report.render.output import frame_csv, frame_json, record_json
from fallow.report.render.terminal import job_lines
from fallow.report.top import top_view
from fallow.report.usage.statement import covered_accounts
from fallow.report.usage.table import usage_lines
from fallow.web.answers import as_json
from fallow.web.gate import MUNGE
from fallow.web.routes.jobs import Searched
from fallow.web.visits import Chosen, ForUsers, Names, names

router = APIRouter(prefix=MUNGE.rstrip("/"))
Form = Literal["table", "json", "csv"]
_MOST_STATEMENTS = 100
_WHOLE_DAYS = Notice(
    "note", "The portal answered. It counts whole days, from midnight UTC, and only the jobs that you may see."
)


@router.get("/link")
def link(visit: ForUsers) -> Response:
    identities = visit.request.app.state.identities
    # Behind a proxy that names its users, the address is all that they need.
    code = None if identities.options.user_header else identities.links.issue(visit.queries.viewer.user)
    return as_json({"output": code or ""})


@router.get("/job")
def job(visit: ForUsers, job_id: str, form: Form = "table", run: int | None = None, page: bool = False) -> Response:
    runs = visit.queries.runs(job_id)
    several = Notice("note", f"This is run {run or runs.height} of the job's {runs.height}. Choose with --run N.")
    view = partial(_job, form, page, [several] * (runs.height > 1))
    return as_json(visit.queries.study(runs, run, view, math.inf if page else 2 * HOUR))


@router.get("/jobs")
def jobs(
    visit: ForUsers,
    search: Searched,
    form: Form = "table",
    sort: str = "",
    limit: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    if not sort:
        search = replace(search, sort="-wasted_gpu_hours")
        is_measured = visit.queries.jobs(search, 0, 1).rows["wasted_gpu_hours"].count()
        search = search if is_measured else replace(search, sort="submit")
    return as_json(_answer(visit.queries.export(search, limit, partial(_jobs, form)), visit.queries.notices()))


@router.get("/usage")
def usage(
    visit: ForUsers, where: Chosen, by: UsageKey = "user", form: Form = "table", statements: bool = False
) -> Response:
    found, pages = visit.queries.usage(by, where), {}
    if statements:
        accounts = [name for name in covered_accounts(found) if visit.queries.sees_all_of("account", name)]
        if len(accounts) > _MOST_STATEMENTS:
            raise InputError(f"the portal writes at most {_MOST_STATEMENTS} statements. Choose some with --account.")
        pages = {name: visit.queries.statement("account", name, where) for name in accounts}
        # Someone who coordinates no account gets a statement of their own jobs.
        user = visit.queries.viewer.user
        pages = pages or {user: visit.queries.statement("user", user, where)}
    return as_json(_answer(_usage(form, found), [_WHOLE_DAYS, *found.notices], pages))


@router.get("/top")
def top(visit: ForUsers, job_id: str = "", user: Names = (), form: Form = "table") -> Response:
    found = visit.queries.now().only(job_id or None, names(user))
    return as_json(_answer(top_view(found, form, visit.queries.viewer.user, is_chosen=bool(job_id or user))))


def _answer(output: str, notices: Iterable[Notice] = (), pages: Mapping[str, str] | None = None) -> dict[str, Any]:
    return {"output": output, "notices": list(notices), "pages": pages or {}}


def _job(form: Form, with_page: bool, notices: list[Notice], study: JobStudy) -> dict[str, Any]:
    study = replace(study, notices=(*notices, *study.notices))
    if form == "table":
        output = job_summary(study)
    else:
        output = record_json(profile_record(study)) if form == "json" else frame_csv(finding_table(study))
    return _answer(output, study.notices, {"job": job_page(study)} if with_page else None)


def _jobs(form: Form, rows: pl.DataFrame) -> str:
    return "".join(job_lines(rows)) if form == "table" else (frame_json if form == "json" else frame_csv)(rows)


def _usage(form: Form, found: Usage) -> str:
    return "".join(usage_lines(found)) if form == "table" else (frame_json if form == "json" else frame_csv)(found.rows)
