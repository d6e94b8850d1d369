"""The settings of the portal, and of the commands that ask it. docs/portal.md explains each."""

import ipaddress
import re
from urllib.parse import quote, urlsplit

import msgspec

from fallow.model.units import parse_duration, parse_mib

_URL = re.compile(r"https?://(\[[0-9a-f:]+\]|[\w.-]+)(:[0-9]{1,5})?(/[\w.~-]+)*/?", re.ASCII | re.IGNORECASE)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def checked_url(url: str) -> str:
    """The portal's address, with a slash at its end. Raises ValueError."""
    if not _URL.fullmatch(url):
        raise ValueError(f"{url!r} is not an address such as https://hpc.example.org/fallow/")
    if (parts := urlsplit(url)).scheme == "http" and not is_loopback(parts.hostname or ""):
        raise ValueError(f"{url} would send sign-in links over the network in the clear. Use https")
    return url.rstrip("/") + "/"


class PortalSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    url: str | None = None
    user: str = "fallow"
    munge_socket: str | None = None
    operators: tuple[str, ...] = ()
    coordinators: dict[str, tuple[str, ...]] = {}
    task_time: str = "30m"
    task_memory: str = "4G"

    def __post_init__(self) -> None:
        if self.url is not None:
            checked_url(self.url)
        if not (parse_duration(self.task_time) and parse_mib(self.task_memory)):
            raise ValueError("task_time and task_memory cannot be 0")

    @property
    def address(self) -> str | None:
        return self.url and checked_url(self.url)

    def job_page(self, job_id: str, cluster_name: str | None) -> str | None:
        cluster = f"?cluster={quote(cluster_name, safe='')}" if cluster_name else ""
        return self.address and f"{self.address}jobs/{quote(job_id, safe='')}{cluster}"
