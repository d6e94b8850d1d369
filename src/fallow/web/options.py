"""How the portal listens, and how it learns who is asking."""

import re
from dataclasses import dataclass
from pathlib import Path

from fallow.config.portal import checked_url, is_loopback
from fallow.model.errors import InputError

DEFAULT_LISTEN, SOCKET = "127.0.0.1:8477", "/run/fallow-portal/portal.sock"


@dataclass(frozen=True, kw_only=True)
class PortalOptions:
    """The options of `fallow serve`, which docs/portal.md explains."""

    listen: str = DEFAULT_LISTEN
    url: str | None = None
    munge: bool = False
    user_header: str | None = None
    proxy_group: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plain_http: bool = False
    prometheus: str | None = None
    cache: Path | None = None

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "url", self.url and checked_url(self.url))
        except ValueError as error:
            raise InputError(f"--url: {error}.") from error
        if self.user_header is not None and not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", self.user_header):
            raise InputError(f"--user-header takes a header's name such as X-Remote-User, not {self.user_header!r}.")
        if self.tls_key and not self.tls_cert:
            raise InputError("--tls-key needs --tls-cert.")
        if self.socket_path:
            if self.tls_cert:
                raise InputError("a Unix socket needs no --tls-cert. Give the certificate to the proxy.")
        elif self.user_header or self.proxy_group:
            raise InputError(
                "--user-header and --proxy-group need a Unix socket, as in --listen /run/fallow-portal/portal.sock. "
                "Any user can connect to a port, and name anyone."
            )
        elif not (is_loopback(self.address[0]) or self.tls_cert or self.allow_plain_http):
            raise InputError(
                f"on {self.address[0]}, sign-in links would cross the network in the clear. Give --tls-cert and "
                "--tls-key, or listen on 127.0.0.1 and use `ssh -L`. To accept the risk, add --allow-plain-http."
            )

    @property
    def socket_path(self) -> Path | None:
        return Path(self.listen).absolute() if "/" in self.listen or self.listen.endswith(".sock") else None

    @property
    def address(self) -> tuple[str, int]:
        """A port alone means loopback."""
        found = re.fullmatch(r"(?:(\[[0-9A-Fa-f:.]+\]|[\w.-]+):)?(\d{1,5})", self.listen, re.ASCII)
        if not found or int(found[2]) > 65535:
            raise InputError(f"--listen takes PORT, HOST:PORT or a socket's path, not {self.listen!r}.")
        return (found[1] or "127.0.0.1").strip("[]"), int(found[2])

    @property
    def is_for_site(self) -> bool:
        return bool(self.munge or self.user_header)
