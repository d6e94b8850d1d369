"""The settings of `fallow notify`. docs/notify.md explains each."""

import re
from typing import Annotated, ClassVar, Literal

import msgspec

from fallow.model.units import parse_duration

_ADDRESS = re.compile(r"[A-Za-z0-9_+'][A-Za-z0-9._+'-]*@[A-Za-z0-9][A-Za-z0-9.-]*")


def is_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


class Notifying(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    PATHS: ClassVar = ("templates", "state", "smtp_password_file")

    sender: str | None = None
    reply_to: str | None = None
    domain: str | None = None
    addresses: dict[str, str] = {}
    smtp_host: str = "localhost"
    smtp_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 25
    smtp_security: Literal["none", "starttls", "tls"] = "none"
    smtp_user: str | None = None
    smtp_password_file: str | None = None
    templates: str | None = None
    state: str | None = None
    least_gpu_hours: Annotated[float, msgspec.Meta(ge=0)] = 8
    least_core_hours: Annotated[float, msgspec.Meta(ge=0)] = 500
    digest_every: str = "1d"
    warn_idle_after: str | None = None
    cancel_after_warning: str | None = None
    stale_after: str = "20m"
    exempt_users: tuple[str, ...] = ()
    exempt_accounts: tuple[str, ...] = ()
    exempt_partitions: tuple[str, ...] = ()
    exempt_qos: tuple[str, ...] = ()
    exempt_jobs: tuple[str | int, ...] = ()
    exempt_rules: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("digest_every", "warn_idle_after", "cancel_after_warning", "stale_after"):
            if (text := getattr(self, name)) is not None and not parse_duration(text) and name != "digest_every":
                raise ValueError(f"{name} cannot be 0. To turn it off, leave it out")
        for kind in ("users", "accounts", "partitions", "qos", "jobs"):
            if listed := [name for name in getattr(self, f"exempt_{kind}") if "," in str(name)]:
                raise ValueError(f"exempt_{kind}: give each name in {listed[0]!r} its own quotes")
        for address in (self.sender, self.reply_to, *self.addresses.values()):
            if address is not None and not is_address(address):
                raise ValueError(f"{address!r} is not an address such as hpc@example.org")
        if self.domain is not None and not is_address(f"user@{self.domain}"):
            raise ValueError(f"{self.domain!r} is not a domain such as example.org")

    def seconds(self, name: str) -> float | None:
        return None if (text := getattr(self, name)) is None else parse_duration(text)

    def address_of(self, user: str) -> str | None:
        address = self.addresses.get(user, f"{user}@{self.domain or ''}")
        return address if is_address(address) else None
