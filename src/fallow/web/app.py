"""The application: every route behind the gate, and errors as answers."""

import logging

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from fallow import __version__
from fallow.model.errors import FallowError, InputError
from fallow.portal.child import LimitError
from fallow.portal.errors import BusyError, ForbiddenError, NotFoundError
from fallow.portal.state import PortalState
from fallow.web.answers import refusal
from fallow.web.gate import Gate
from fallow.web.identity import Identities
from fallow.web.routes import assets, cluster, commands, job, jobs, now, session, usage, whatif
from fallow.web.visits import ACCESS

ROUTERS = [own.router for own in (now, jobs, job, usage, cluster, whatif, commands, session, assets)]
_STATUSES = {NotFoundError: 404, ForbiddenError: 403, InputError: 400, BusyError: 503}
_log = logging.getLogger("fallow.portal")


def access_of(route: object) -> str:
    """Whom a route is for. One that does not say stops the server from starting."""
    needs = route.dependant.dependencies if isinstance(route, APIRoute) else []
    if len(declared := [ACCESS[need.call] for need in needs if need.call in ACCESS]) != 1:
        raise TypeError(f"{route} needs one parameter of the type ForUsers, ForOperators or ForStrangers")
    return declared[0]


def make_app(state: PortalState, identities: Identities) -> ASGIApp:
    # FastAPI's own pages of documentation load scripts from elsewhere.
    app = FastAPI(title="Fallow", version=__version__, openapi_url=None, redirect_slashes=False)
    app.state.portal, app.state.identities = state, identities
    for router in ROUTERS:
        for route in router.routes:
            access_of(route)
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, FallowError, Exception):
        app.add_exception_handler(kind, _explained)
    return Gate(GZipMiddleware(app, compresslevel=1), identities)


def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(
            request, error.status_code, "there is no such page." if error.status_code == 404 else error.detail
        )
    if isinstance(error, RequestValidationError):
        return refusal(
            request, 400, " ".join(f"`{own['loc'][-1]}` is wrong: {own['msg'].lower()}." for own in error.errors())
        )
    if status := next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None):
        return refusal(request, status, str(error))
    if isinstance(error, LimitError):
        return refusal(request, 400, f"this request is too heavy: {error} Ask for less.")
    # Its text may name other people's files and jobs.
    _log.error("%s failed: %s", request.scope["path"], error)
    return refusal(request, 500, "the portal could not answer. Its log says why, and other pages may still work.")
