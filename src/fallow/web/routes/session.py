"""Signing in and out."""

from fastapi import APIRouter
from starlette.responses import Response

from fallow.web.answers import Links, as_json, refusal, see_other
from fallow.web.gate import SIGN_IN
from fallow.web.identity import LINK_S, Identities
from fallow.web.visits import ForStrangers, ForUsers

router = APIRouter()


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


@router.get("/api/me")
def me(visit: ForUsers) -> Response:
    """Who you are here, and the store's clusters."""
    viewer, names = visit.queries.viewer, [name or None for name in visit.queries.cluster_names]
    return as_json({"user": viewer.user, "role": viewer.role, "accounts": visit.queries.accounts, "clusters": names})
