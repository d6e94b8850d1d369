"""Mailing a letter, with the mail log written first."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from email.message import EmailMessage
from typing import Literal

from fallow.notify.letters import Letter
from fallow.notify.mail_log import MailLog
from fallow.notify.post import Post, Refused, Unconfirmed

Status = Literal["planned", "sent", "refused", "unconfirmed", "no_address", "not_cancelled"]


@dataclass(frozen=True)
class Dispatcher:
    mail_log: MailLog
    post: Post
    clock: Callable[[], datetime]

    def mail(self, letter: Letter, message: EmailMessage, address: str) -> tuple[Status, str | None]:
        begun = []

        def begin() -> None:
            self.mail_log.add(entry := letter.begun(letter.kind, self.clock(), address))
            begun.append(entry)

        try:
            self.post.send(message, address, begin)
        except Refused as error:
            if begun:
                self.mail_log.settle(begun[0], "refused", self.clock())
            return "refused", str(error)
        except Unconfirmed as error:
            return "unconfirmed", str(error)
        self.mail_log.settle(begun[0], "done", self.clock())
        return "sent", None
