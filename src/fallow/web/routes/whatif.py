"""What-if runs: the form, their progress, their results and their files."""

import io
import time
import zipfile
from collections import defaultdict
from functools import partial
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Body, Depends
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from fallow.model.cluster import RESOURCE_NOUNS
from fallow.model.errors import InputError
from fallow.portal.replays import MOST_SCENARIOS
from fallow.portal.tasks import Task
from fallow.recommend.evaluation.support import fits_poorly
from fallow.recommend.whatif import WhatIf
from fallow.report.render.figures import BANNERS
from fallow.report.render.output import as_record
from fallow.report.render.page import PortalParts, render
from fallow.report.scenarios import whatif as wording
from fallow.report.scenarios.folder import READ_BY_SLURM, whatif_folders, whatif_record
from fallow.web.answers import as_json, download, see_other
from fallow.web.periods import day, with_default
from fallow.web.visits import ForOperators, Period, Visit, period_of

router = APIRouter()
# Each change's label and example. Those after the first six are folded away.
FIELDS = {
    "add_gpus": ("Add GPUs", "h100=8, or h100=-8 for fewer"),
    "load_pct": ("More load, in percent", "20, or -20 for less"),
    "max_time": ("Longest time limit", "2d"),
    "user_cap": ("Most GPUs for one user", "16"),
    "cancel_idle": ("End jobs that are idle for", "1h"),
    "right_size": ("Percent of users who follow advice", "50"),
    "restart_cost": ("Cost of restarting a split job", "10m"),
    "right_size_only": ("Advice only on", "time, gpus, cpus or memory"),
    "short_partition": ("A partition for limits up to", "2h"),
    "short_nodes_pct": ("Its percent of the nodes", "10"),
    "preemptible": ("Accounts to make preemptible", "names, with commas"),
    "backlog_pct": ("Extra work for that tier, in percent", "10"),
    "share": ("Share GPUs by", "shards, mps, mig7, mig4, mig3 or mig2"),
    "share_nodes_pct": ("Percent of nodes that share", "100"),
}


async def _form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


@router.get("/whatif")
def form(visit: ForOperators, like: str = "") -> Response:
    """`like` fills the form in from an earlier run."""
    if not like:
        return _form_page(visit, {"since": day(with_default(visit, period_of("", "")).since)})
    task = visit.queries.task(like, "whatif")
    values = {f"{key}.{nth}": str(value) for nth, own in enumerate(task.scenarios, 1) for key, value in own.items()}
    return _form_page(visit, values | {"since": day(task.where.since), "until": day(task.where.until)})


@router.post("/whatif")
def start(visit: ForOperators, values: Annotated[dict[str, str], Depends(_form)]) -> Response:
    scenarios = defaultdict[str, dict[str, str]](dict)
    for name, value in values.items():
        key, _, nth = name.partition(".")
        if nth and value.strip():
            scenarios[nth][key] = value.strip()
    try:
        where = period_of(values.get("since", ""), values.get("until", ""))
        task = visit.queries.whatif([scenarios[nth] for nth in sorted(scenarios)], where.since, where.until)
    except InputError as error:
        return _form_page(visit, values, str(error))
    return see_other(visit.link(f"whatif/{task.id}"))


@router.get("/whatif/{task_id}")
def result(visit: ForOperators, task_id: str) -> Response:
    if (task := visit.queries.task(task_id, "whatif")).state != "done":
        return visit.page("task.html", "whatif", task=task, title="What if")
    parts = visit.parts("whatif", visit.fragment("whatif_lead.html", task=task))
    return HTMLResponse(visit.queries.result(task, partial(_result_page, parts)))


@router.get("/whatif/{task_id}/files.zip")
def files(visit: ForOperators, task_id: str) -> Response:
    content = visit.queries.result(visit.queries.task(task_id, "whatif"), _archive)
    return download(content, "fallow-whatif.zip", "application/zip")


@router.post("/tasks/{task_id}/cancel")
def cancel(visit: ForOperators, task_id: str) -> Response:
    visit.queries.cancel(task := visit.queries.task(task_id))
    return see_other(visit.link(f"whatif/{task.id}" if task.kind == "whatif" else "cluster"))


@router.get("/api/whatif")
def runs_json(visit: ForOperators) -> Response:
    """The latest runs."""
    return as_json(list(map(task_record, visit.queries.tasks("whatif"))))


@router.post("/api/whatif")
def start_json(
    visit: ForOperators, period: Period, scenarios: Annotated[list[dict[str, Any]], Body(embed=True)]
) -> Response:
    """Starts a run. Each of `scenarios` has the keys of a scenario in TOML, and `new_config` is a file's text."""
    return as_json(task_record(visit.queries.whatif(scenarios, period.since, period.until)), 202)


@router.get("/api/whatif/{task_id}")
def result_json(visit: ForOperators, task_id: str) -> Response:
    """A run's progress, and when it is done, its `result` as `fallow whatif --format json` gives it."""
    record = task_record(task := visit.queries.task(task_id, "whatif"))
    return as_json(
        record | {"result": visit.queries.result(task, whatif_record) if record["state"] == "done" else None}
    )


@router.delete("/api/tasks/{task_id}")
def cancel_json(visit: ForOperators, task_id: str) -> Response:
    """Cancels a what-if run or a report."""
    visit.queries.cancel(task := visit.queries.task(task_id))
    return as_json(task_record(task))


def task_record(task: Task) -> dict[str, Any]:
    record = as_record(task, without=("where", "scenarios", "stamp"))
    return record | {name: as_record(task.where)[name] for name in ("since", "until", "cluster_name")}


def _form_page(visit: Visit, values: dict[str, str], error: str = "") -> Response:
    shown = {"fields": FIELDS, "values": values, "error": error, "most": MOST_SCENARIOS}
    return visit.page("whatif_form.html", "whatif", 400 if error else 200, tasks=visit.queries.tasks("whatif"), **shown)


def _result_page(parts: PortalParts, found: WhatIf) -> str:
    banners = [BANNERS[trait] for trait in sorted(found.traits)]
    values = {"is_poor": bool(found.fit and fits_poorly(found.fit)), "noun": RESOURCE_NOUNS[found.resource]}
    return render("portal/whatif.html", parts, result=found, wording=wording, banners=banners, **values)


def _archive(found: WhatIf) -> bytes:
    """The folder of `fallow whatif`, with the same modes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for folder, texts in whatif_folders(found).items():
            for name, text in texts.items():
                entry = zipfile.ZipInfo("/".join(filter(None, ["fallow-whatif", folder, name])), time.gmtime()[:6])
                entry.external_attr = (0o100644 if name in READ_BY_SLURM else 0o100640) << 16
                archive.writestr(entry, text.encode(errors="backslashreplace"), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
