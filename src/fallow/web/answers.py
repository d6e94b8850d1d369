"""Pages, JSON, downloads and refusals as responses, and the links between pages."""

import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from fallow.report.render.page import render

_TITLES = {400: "That cannot be done", 401: "Who are you?", 404: "Not found", 429: "Busy", 503: "Busy"}
_FOR_PROGRAMS = ("/api/", "/munge/")
_SAFE_ID = re.compile(r"[0-9A-Za-z][\w+\[\],:%-]*", re.ASCII)


@dataclass(frozen=True)
class Links:
    """Every link is relative, so that the portal works under any prefix. `cluster` is added where there are several."""

    root: str
    cluster: str | None = None

    @staticmethod
    def of(request: Request, cluster: str | None = None) -> "Links":
        return Links("../" * (request.scope["raw_path"].count(b"/") - 1) or "./", cluster)

    def __call__(self, page: str = "", /, **values: object) -> str:
        given = {name: value for name, value in ({"cluster": self.cluster} | values).items() if value or value == 0}
        return self.root + page + (f"?{urlencode(given, doseq=True)}" if given else "")

    def job(self, job_id: str | None, page: str = "jobs/{}", /, **values: object) -> str | None:
        """None for an id that cannot stand in a path, as from another scheduler's log."""
        return self(page.format(quote(job_id, safe="")), **values) if job_id and _SAFE_ID.fullmatch(job_id) else None


def as_json(value: object, status: int = 200) -> Response:
    return Response(value if isinstance(value, str) else msgspec.json.encode(value), status, None, "application/json")


def download(content: str | bytes, name: str, media_type: str) -> Response:
    return Response(content, headers={"content-disposition": f'attachment; filename="{name}"'}, media_type=media_type)


def see_other(link: str) -> Response:
    return RedirectResponse(link, 303)


def refusal(request: Request, status: int, message: str) -> Response:
    if request.scope["path"].startswith(_FOR_PROGRAMS):
        response = as_json({"error": message}, status)
    else:
        values = {"title": _TITLES.get(status, "Refused" if status < 500 else "It failed"), "status": status}
        message = message[:1].upper() + message[1:]
        page = render("portal/refusal.html", None, message=message, link=Links.of(request), **values)
        response = HTMLResponse(page, status)
    if status in (429, 503):
        response.headers["retry-after"] = "5"
    return response
