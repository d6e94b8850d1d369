"""The GPUs and the queue now."""

from collections import defaultdict
from functools import lru_cache
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from markupsafe import Markup
from starlette.responses import Response

from fallow.portal.present import Overview
from fallow.present.gpus import GpuNow, Status
from fallow.report.render.page import fragment
from fallow.report.top import snapshot_record
from fallow.web.answers import Links, as_json, see_other
from fallow.web.visits import ForUsers

router = APIRouter()
STATUSES = {
    "working": "Working",
    "idle": "Held but idle",
    "held": "Held, not measured",
    "free": "Free",
    "down": "Down",
    "silent": "Silent",
}
_SHOWN, PAGE = 15, 100


@router.get("/")
def now(visit: ForUsers, token: str = "") -> Response:
    if user := visit.request.app.state.identities.keys.user_of(token):
        # The secret leaves the address bar, so that the page's link can be sent.
        visit.request.app.state.identities.sign_in(user, visit.request, response := see_other(visit.same("")))
        return response
    found, viewer = visit.queries.now(), visit.queries.viewer
    own = [job for job in found.jobs if job.user == viewer.user]
    own.sort(key=lambda job: (job.state != "RUNNING", -(job.idle_s or 0)))
    idle = _longest_first([gpu for gpu in found.gpus if gpu.status == "idle"])
    return visit.page(
        "now.html",
        "now",
        now=found,
        statuses=STATUSES,
        totals={name: sum(getattr(kind, name) for kind in found.by_gpu_type) for name in ("gpus", *STATUSES)},
        jobs=own[:_SHOWN],
        job_count=len(own),
        idle=idle[:_SHOWN],
        partitions=visit.queries.overview().partitions,
        grid=_grid(visit.queries.overview(), visit.link),
    )


@router.get("/gpus")
def gpus(
    visit: ForUsers,
    status: Status | Literal[""] = "",
    gpu_type: str = "",
    node: str = "",
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    found = visit.queries.now()
    chosen = [
        gpu
        for gpu in found.gpus
        if status in ("", gpu.status) and gpu_type in ("", gpu.gpu_type) and node in ("", gpu.node)
    ]
    chosen = _longest_first(chosen) if status == "idle" else chosen
    values = {"gpus": chosen[offset : offset + PAGE], "total": len(chosen), "offset": offset, "limit": PAGE}
    return visit.page("gpus.html", "now", 200, now=found, statuses=STATUSES, **values)


@router.get("/api/now")
def now_json(visit: ForUsers) -> Response:
    """As `fallow top --format json`, with the queue by partition."""
    partitions = visit.queries.overview().partitions
    return as_json(snapshot_record(visit.queries.now()) | {"by_partition": partitions})


def _longest_first(idle: list[GpuNow]) -> list[GpuNow]:
    return sorted(idle, key=lambda gpu: -(gpu.idle_s or 0))


@lru_cache(4)
def _grid(overview: Overview, link: Links) -> Markup:
    """It names nobody, so all viewers share it."""
    by_type = defaultdict[str, defaultdict[str, list[GpuNow]]](lambda: defaultdict(list))
    for gpu in overview.gpus:
        by_type[gpu.gpu_type][gpu.node].append(gpu)
    return fragment("portal/grid.html", by_type=sorted(by_type.items()), link=link)
