"""Handing mail to an SMTP server, with the mail log written first."""

import smtplib
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from email.message import EmailMessage
from email.policy import SMTP
from pathlib import Path
from typing import Literal

from fallow.config.notifying import Notifying
from fallow.model.errors import InputError
from fallow.notify.letters import Letter
from fallow.notify.mail_log import MailLog
from fallow.system.text import as_text

Status = Literal["planned", "sent", "refused", "unconfirmed", "no_address", "not_cancelled"]
_TIMEOUT_S = 60


class Refused(Exception):
    """The server certainly has not taken the mail."""


class Unconfirmed(Exception):
    """The server may have taken the mail, but did not confirm it."""


class Post:
    """An SMTP client that connects at the first mail. If that fails, all later mails fail at once."""

    def __init__(self, settings: Notifying) -> None:
        self._settings, self._password = settings, _password(settings)
        self._place = f"{settings.smtp_host}:{settings.smtp_port}"
        self._server: smtplib.SMTP | None = None
        self._unreachable: Refused | None = None

    def send(self, message: EmailMessage, address: str, committing: Callable[[], None]) -> None:
        """Sends one mail. `committing` is called just before its content goes to the server."""
        server, content = self._connection(), message.as_bytes(policy=SMTP)
        try:
            self._expect(server.mail(str(self._settings.sender)))
            self._expect(server.rcpt(address))
        except OSError as error:
            self.close()
            raise Refused(f"{self._place} broke off: {error}") from error
        committing()
        try:
            self._expect(server.data(content))
        except smtplib.SMTPDataError as error:
            self._expect((error.smtp_code, error.smtp_error))
        except OSError as error:
            self.close()
            raise Unconfirmed(f"{self._place} broke off before it answered: {error}") from error

    def close(self) -> None:
        if server := self._server:
            self._server = None
            with suppress(OSError):
                server.quit()
            server.close()

    def _expect(self, reply: tuple[int, bytes | str]) -> None:
        code, text = reply
        if not 200 <= code < 300:
            self.close()
            said = text.decode(errors="replace") if isinstance(text, bytes) else text
            raise Refused(f"{self._place} answered {code} {said}")

    def _connection(self) -> smtplib.SMTP:
        if self._unreachable:
            raise self._unreachable
        if not self._server:
            settings = self._settings
            place = settings.smtp_host, settings.smtp_port
            try:
                if settings.smtp_security == "tls":
                    self._server = smtplib.SMTP_SSL(*place, timeout=_TIMEOUT_S, context=ssl.create_default_context())
                else:
                    self._server = smtplib.SMTP(*place, timeout=_TIMEOUT_S)
                if settings.smtp_security == "starttls":
                    self._server.starttls(context=ssl.create_default_context())
                self._server.ehlo_or_helo_if_needed()
                if settings.smtp_user:
                    self._server.login(settings.smtp_user, self._password)
            except (OSError, UnicodeError) as error:
                self.close()
                self._unreachable = Refused(f"cannot use the mail server {self._place}: {error}")
                raise self._unreachable from error
        return self._server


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


def _password(settings: Notifying) -> str:
    if not settings.smtp_user:
        return ""
    if settings.smtp_security == "none" or not settings.smtp_password_file:
        raise InputError('smtp_user needs smtp_password_file, and smtp_security = "starttls" or "tls".')
    try:
        return as_text(Path(settings.smtp_password_file).read_bytes()).strip("\r\n")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot read the password in {settings.smtp_password_file}: {type(error).__name__}."
        ) from error
