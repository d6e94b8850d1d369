"""Carrying a letter out, with the ledger written first."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from email.message import EmailMessage
from typing import Literal

from fallow.model.errors import FallowError
from fallow.notify.ledger import FORMAT_VERSION, Entry, Kind, Ledger
from fallow.notify.letters import Letter
from fallow.notify.post import Post, Refused, Unconfirmed
from fallow.slurm.commands import run

Status = Literal["planned", "sent", "refused", "unconfirmed", "no_address", "not_cancelled"]
_QUICK_S = 120


@dataclass(frozen=True)
class Dispatcher:
    ledger: Ledger
    post: Post
    clock: Callable[[], datetime]

    def cancel(self, letter: Letter) -> str | None:
        """What went wrong, if anything. The id is the printed one: a task's raw id can name its whole array."""
        note = self._noter(letter, "scancel")
        note("begun")
        try:
            run(["scancel", "--state=RUNNING", f"--user={letter.user}", letter.job_ids[0]], _QUICK_S)
        except FallowError as error:
            note("refused")
            return str(error)
        note("done")
        return None

    def mail(self, letter: Letter, message: EmailMessage, address: str) -> tuple[Status, str | None]:
        note = self._noter(letter, letter.kind, address)
        begun = []
        try:
            self.post.send(message, address, lambda: begun.append(note("begun")))
        except Refused as error:
            if begun:
                note("refused")
            return "refused", str(error)
        except Unconfirmed as error:
            return "unconfirmed", str(error)
        note("done")
        return "sent", None

    def _noter(
        self, letter: Letter, kind: Kind, address: str | None = None
    ) -> Callable[[Literal["begun", "done", "refused"]], Entry]:
        name = secrets.token_hex(8)

        def note(status: Literal["begun", "done", "refused"]) -> Entry:
            facts = letter.user, letter.runs, address, letter.idle_s, letter.cancel_after_s, letter.seen
            self.ledger.add(entry := Entry(FORMAT_VERSION, name, kind, status, self.clock(), *facts))
            return entry

        return note
