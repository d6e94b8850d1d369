"""Who is looking, and in which role."""

import grp
import logging
import os
import pwd
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from fallow.analysis.cluster.anonymize import without_names
from fallow.config.portal import PortalSettings
from fallow.formats.text.files import decode
from fallow.model.errors import FallowError
from fallow.model.notices import Notice
from fallow.monitor.attribution.processes import user_name
from fallow.slurm.commands import run

ASK_EVERY_S = 120
# A role that Slurm has not confirmed for this long may have been taken away.
_TRUSTED_S = 900
_USERS = ("sacctmgr", "-nP", "show", "user", "withcoord", "format=User,AdminLevel,Coordinators")


@dataclass(frozen=True)
class Viewer:
    """`accounts` are those that the user coordinates."""

    user: str
    is_operator: bool = False
    accounts: tuple[str, ...] = ()

    @property
    def role(self) -> str:
        return "operator" if self.is_operator else "coordinator" if self.accounts else "user"

    def redacted(self, notices: Iterable[Notice]) -> tuple[Notice, ...]:
        """Notices about the whole site, whose examples and sources may name anyone."""
        return tuple(dict.fromkeys(notices if self.is_operator else map(without_names, notices)))


class Roles:
    """Operators and coordinators, from Slurm's accounting and from the settings."""

    def __init__(self, settings: PortalSettings) -> None:
        self._operators = {"root", user_name(os.geteuid()), *settings.operators}
        self._accounts = defaultdict[str, list[str]](list)
        for account, users in settings.coordinators.items():
            for user in users:
                self._accounts[user].append(account)
        self._in_slurm, self._confirmed = dict[str, Viewer](), float("-inf")

    def ask_slurm(self) -> None:
        try:
            rows = [line.split("|") for line in decode(run(list(_USERS), 60)).splitlines()]
        except FallowError as error:
            logging.getLogger("fallow.portal").warning("Slurm did not name its operators: %s", error)
            return
        self._in_slurm = {
            user: Viewer(user, level in ("Operator", "Administrator"), tuple(filter(None, accounts.split(","))))
            for user, level, accounts in (row for row in rows if len(row) == 3)
        }
        self._confirmed = time.monotonic()

    def viewer(self, user: str) -> Viewer:
        known = self._in_slurm.get(user) if time.monotonic() - self._confirmed < _TRUSTED_S else None
        known = known or Viewer(user)
        is_named = not user.startswith("@") and user in self._operators
        is_operator = known.is_operator or is_named or any(_is_member(user, name) for name in self._operators)
        return Viewer(user, is_operator, tuple(sorted({*known.accounts, *self._accounts.get(user, ())})))


def _is_member(user: str, name: str) -> bool:
    """Whether `name` is a Unix group, written @GROUP, that has the user."""
    with suppress(KeyError):
        return name[:1] == "@" and grp.getgrnam(name[1:]).gr_gid in os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    return False
