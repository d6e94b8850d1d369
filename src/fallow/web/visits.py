"""The access that a route declares, by the type of its first parameter, and what it gets with that."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated
from zoneinfo import ZoneInfo

from fastapi import Depends, Query
from markupsafe import Markup
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse

from fallow.model.errors import InputError
from fallow.model.options import Filter
from fallow.model.units import parse_moment
from fallow.portal.errors import ForbiddenError
from fallow.portal.queries import Queries
from fallow.report.render.figures import BANNERS
from fallow.report.render.page import PortalParts, fragment, render
from fallow.web.answers import Links

Names = Annotated[tuple[str, ...], Query(description="One or more, repeated or with commas.")]


@dataclass(frozen=True)
class Visit:
    request: Request
    queries: Queries
    link: Links

    def same(self, page: str, /, **changes: object) -> str:
        """A link to a page with this request's parameters, and some changed."""
        given = self.request.query_params
        kept = {name: [*filter(None, given.getlist(name))] for name in given if name != "token"}
        return self.link(page, **kept | changes)

    def parts(self, place: str, lead: str = "") -> PortalParts:
        """`place` is the entry of the bar that the page belongs to."""
        signs_out = not self.request.app.state.identities.options.user_header
        bar = self.fragment("bar.html", place=place, signs_out=signs_out)
        return PortalParts(self.link.root, bar, Markup(lead))

    def fragment(self, template: str, **values: object) -> Markup:
        return fragment(f"portal/{template}", **self._shared | values)

    def page(self, template: str, place: str, /, status: int = 200, **values: object) -> HTMLResponse:
        page = render(f"portal/{template}", self.parts(place), **self._shared | values)
        return HTMLResponse(page, status)

    @property
    def _shared(self) -> dict[str, object]:
        queries = self.queries
        return {
            "viewer": queries.viewer,
            "cluster_name": queries.cluster_name,
            "cluster_names": queries.cluster_names,
            "banners": [BANNERS[trait] for trait in sorted(queries.traits)],
            "basis": "generated" if "generated" in queries.traits else "measured",
            "link": self.link,
            "same": self.same,
            "given": self.request.query_params,
        }


async def for_users(request: Request, cluster: str = "") -> Visit:
    state = request.app.state.portal
    queries = Queries(state, await run_in_threadpool(state.roles.viewer, request.scope["user"]), cluster)
    return Visit(request, queries, Links.of(request, queries.cluster_name if queries.cluster_names[1:] else None))


async def for_operators(visit: Annotated[Visit, Depends(for_users)]) -> Visit:
    if not visit.queries.viewer.is_operator:
        raise ForbiddenError("this is for the cluster's operators.")
    return visit


async def for_strangers(request: Request) -> Request:
    return request


async def _period(since: str = "", until: str = "") -> Filter:
    return period_of(since, until)


def period_of(since: str, until: str) -> Filter:
    """Times are as on the command line, and in UTC unless they have a zone."""
    now = datetime.now(UTC)
    first, last = (parse_moment(text, ZoneInfo("UTC"), now=now) if text.strip() else None for text in (since, until))
    if first and last and first >= last:
        raise InputError("a period's start must be earlier than its end.")
    return Filter(first, last)


async def _chosen(
    period: Annotated[Filter, Depends(_period)],
    user: Names = (),
    account: Names = (),
    partition: Names = (),
    qos: Names = (),
) -> Filter:
    return Filter(period.since, period.until, names(user), names(account), names(partition), names(qos))


def names(given: Iterable[str]) -> tuple[str, ...]:
    return tuple(item.strip() for value in given for item in value.split(",") if item.strip())


ForUsers = Annotated[Visit, Depends(for_users)]
ForOperators = Annotated[Visit, Depends(for_operators)]
ForStrangers = Annotated[Request, Depends(for_strangers)]
ACCESS = {for_users: "users", for_operators: "operators", for_strangers: "strangers"}
Period = Annotated[Filter, Depends(_period)]
Chosen = Annotated[Filter, Depends(_chosen)]
