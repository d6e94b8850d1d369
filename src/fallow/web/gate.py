"""What every request passes first: its identity, its origin and its limits."""

import asyncio
from collections import Counter, defaultdict
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fallow.model.errors import FallowError
from fallow.web.answers import refusal
from fallow.web.identity import Identities

# SIGN_IN alone is open to strangers, and it shows nothing. Under MUNGE, only a credential counts.
SIGN_IN, MUNGE = "/sign-in", "/munge/"
AT_ONCE, MOST_WAITING, MOST_BODY_BYTES = 4, 30, 2**21
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class Gate:
    """Puts the asker's name in `scope["user"]`. No route is reached without one, even one that declares no access."""

    def __init__(self, app: ASGIApp, identities: Identities) -> None:
        self._app, self._identities, self._open = app, identities, Counter[str]()
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(AT_ONCE))
        self._proofs = asyncio.Semaphore(AT_ONCE)
        self._prefix = urlsplit(identities.url or "").path.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        # Some proxies pass the prefix on, and others take it off.
        if self._prefix and scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
            scope["raw_path"] = scope["raw_path"].removeprefix(self._prefix.encode())

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        if refused := await self._refused(request):
            await refusal(request, *refused)(scope, receive, send_guarded)
            return
        self._open[user := scope["user"] or ""] += 1
        try:
            async with self._turns[user]:
                await self._app(scope, receive, send_guarded)
        finally:
            self._open[user] -= 1

    async def _refused(self, request: Request) -> tuple[int, str] | None:
        scope, identities, length = request.scope, self._identities, request.headers.get("content-length", "0")
        if identities.is_cross_site(request):
            return 403, "the request came from another site."
        if scope["path"].startswith(MUNGE):
            try:
                async with self._proofs:
                    scope["user"] = await run_in_threadpool(identities.proven_user, request)
            except FallowError:
                return 503, "the portal cannot reach MUNGE."
        else:
            scope["user"] = identities.user_of(request)
        if not (scope["user"] or (scope["path"] == SIGN_IN and request.method == "GET")):
            return 401, how_to_sign_in(identities, by_munge=scope["path"].startswith(MUNGE))
        if "transfer-encoding" in request.headers or int(length) > MOST_BODY_BYTES:
            return 413, f"a request must state its length, of at most {MOST_BODY_BYTES >> 20} MiB."
        if self._open[scope["user"] or ""] >= MOST_WAITING:
            return 429, f"you have {MOST_WAITING} requests under way. Wait for those."
        return None


def how_to_sign_in(identities: Identities, *, by_munge: bool = False) -> str:
    options = identities.options
    if by_munge:
        causes = "Check `user` under [portal] in the settings, and that both machines have the same MUNGE key."
        return f"the portal did not accept the credential. {causes}" if options.munge else "it runs without --munge."
    if options.user_header:
        return "the site's proxy did not say who you are."
    if options.munge:
        return (
            "to sign in, run `fallow login` on a login node, and open the link that it prints. Then reload this page."
        )
    return "open the link that `fallow serve` printed when it started."
