"""Who is asking: by a secret link, a session, a proxy's header or a MUNGE credential."""

import math
import secrets
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from fallow.config.portal import PortalSettings
from fallow.model.units import HOUR, MINUTE
from fallow.monitor.attribution.processes import user_name
from fallow.slurm.munge import proven_uid
from fallow.web.options import PortalOptions
from fallow.web.tickets import Tickets

LINK_S, SESSION_S = 5 * MINUTE, 12 * HOUR
# What Apache sends for a variable that is not set.
_NOBODY = ("", "(null)")


@dataclass
class Identities:
    """`keys` are the secrets in the links that `serve` prints, which last as long as the server."""

    options: PortalOptions
    settings: PortalSettings
    keys: Tickets = field(default_factory=lambda: Tickets(math.inf))
    links: Tickets = field(default_factory=lambda: Tickets(LINK_S))
    sessions: Tickets = field(default_factory=lambda: Tickets(SESSION_S))
    # Cookies are shared by all ports of a host, so two portals there need two names.
    cookie: str = field(default_factory=lambda: f"fallow-{secrets.token_hex(4)}")

    @property
    def url(self) -> str | None:
        return self.options.url or self.settings.address

    def user_of(self, request: Request) -> str | None:
        """Where a proxy names the users, nothing else does, so that signing out there signs out here."""
        if name := self.options.user_header:
            named = [value.encode("latin-1").decode(errors="replace") for value in request.headers.getlist(name)]
            is_plain = len(named) == 1 and named[0] not in _NOBODY and named[0].isprintable() and "," not in named[0]
            return named[0] if is_plain else None
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip() if scheme.lower() in ("bearer", "token") else request.query_params.get("token")
        return self.keys.user_of(given) or self.sessions.user_of(request.cookies.get(self.cookie))

    def proven_user(self, request: Request) -> str | None:
        """The user whose MUNGE credential was made for this very request."""
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        if not self.options.munge or scheme.lower() != "munge":
            return None
        asked = f"{request.scope['path']}?{request.scope['query_string'].decode('latin-1')}"
        uid = proven_uid(credential, asked, self.settings.munge_socket)
        return None if uid is None else user_name(uid)

    def sign_in(self, user: str, request: Request, response: Response) -> None:
        """Without a path, the cookie is for the folder of this request, which is the portal's prefix."""
        by_proxy = request.headers.get("x-forwarded-proto") == "https" or (
            self.options.socket_path and (self.url or "").startswith("https:")
        )
        is_secure = bool(self.options.tls_cert or by_proxy)
        secret = self.sessions.issue(user)
        response.set_cookie(self.cookie, secret, SESSION_S, path=None, secure=is_secure, httponly=True, samesite="lax")

    def is_cross_site(self, request: Request) -> bool:
        """Another site may only link to a page. To a browser, another port of this host is the same site."""
        headers = request.headers
        own = {headers.get("host"), urlsplit(self.url or "").netloc or None}
        own |= {headers.get("x-forwarded-host")} if self.options.socket_path else set()
        if "origin" in headers and headers["origin"].partition("://")[2] not in own - {None}:
            return True
        is_link = request.method == "GET" and headers.get("sec-fetch-dest", "document") == "document"
        is_link &= headers.get("sec-fetch-mode") == "navigate"
        return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link
