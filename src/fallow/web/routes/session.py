"""Signing in and out, the pages' scripts, and the API's description."""

import gzip
from functools import cache

from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi
from starlette.responses import Response

from fallow import __version__
from fallow.portal.errors import NotFoundError
from fallow.report.render.page import script_text
from fallow.web.answers import Links, as_json, refusal, see_other
from fallow.web.gate import SIGN_IN
from fallow.web.identity import LINK_S, Identities
from fallow.web.visits import ForStrangers, ForUsers

router = APIRouter()
SCRIPTS = ("plotly.js", "charts.js", "chapters.js", "timeline.js", "portal.js")


@router.get(SIGN_IN)
def sign_in(request: ForStrangers, code: str = "", job: str = "") -> Response:
    identities: Identities = request.app.state.identities
    if not (user := identities.links.user_of(code, use_up=True)):
        text = f"this link has been used, or is over {LINK_S // 60} minutes old. For a new one, run `fallow login`."
        return refusal(request, 401, text)
    link = Links.of(request)
    identities.sign_in(user, request, response := see_other(link.job(job) or link()))
    return response


@router.post("/sign-out")
def sign_out(visit: ForUsers) -> Response:
    identities: Identities = visit.request.app.state.identities
    identities.sessions.user_of(visit.request.cookies.get(identities.cookie), use_up=True)
    return see_other(visit.link())


@router.get("/scripts/{name}")
def script(visit: ForUsers, name: str) -> Response:
    if name not in SCRIPTS:
        raise NotFoundError("there is no such script.")
    headers = {"cache-control": "private, max-age=31536000, immutable", "vary": "accept-encoding"}
    if "gzip" in visit.request.headers.get("accept-encoding", ""):
        return Response(_packed(name), 200, headers | {"content-encoding": "gzip"}, "text/javascript")
    return Response(script_text(name), 200, headers, "text/javascript")


@router.get("/api/me")
def me(visit: ForUsers) -> Response:
    """Who you are here, and the store's clusters."""
    viewer, names = visit.queries.viewer, [name or None for name in visit.queries.cluster_names]
    return as_json({"user": viewer.user, "role": viewer.role, "accounts": visit.queries.accounts, "clusters": names})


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
