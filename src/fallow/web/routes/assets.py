"""The pages' scripts, and the API's description."""

import gzip
from functools import cache

from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi
from starlette.responses import Response

from fallow import __version__
from fallow.portal.errors import NotFoundError
from fallow.report.render.page import script_text
from fallow.web.answers import as_json
from fallow.web.visits import ForUsers

router = APIRouter()
SCRIPTS = ("plotly.js", "charts.js", "chapters.js", "timeline.js", "portal.js")


@router.get("/scripts/{name}")
def script(visit: ForUsers, name: str) -> Response:
    if name not in SCRIPTS:
        raise NotFoundError("there is no such script.")
    headers = {"cache-control": "private, max-age=31536000, immutable", "vary": "accept-encoding"}
    if "gzip" in visit.request.headers.get("accept-encoding", ""):
        return Response(_packed(name), 200, headers | {"content-encoding": "gzip"}, "text/javascript")
    return Response(script_text(name), 200, headers, "text/javascript")


@router.get("/api/")
@router.get("/api/openapi.json")
def description(visit: ForUsers) -> Response:
    """These routes, in OpenAPI's form."""
    found = get_openapi(title="Fallow", version=__version__, routes=visit.request.app.routes)
    paths = {path: own for path, own in found["paths"].items() if path.startswith("/api/")}
    return as_json(found | {"paths": paths, "servers": [{"url": ".."}]})


@cache
def _packed(name: str) -> bytes:
    return gzip.compress(script_text(name).encode(), 4)
