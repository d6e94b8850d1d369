"""Letters as e-mail, from templates that an operator can edit."""

from collections.abc import Callable
from datetime import datetime
from email.message import EmailMessage
from email.utils import format_datetime, make_msgid
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment

from fallow.config.notifying import Notifying
from fallow.model.errors import InputError
from fallow.notify.letters import Letter
from fallow.report.render.templating import templates
from fallow.system.text import as_text, printable

TEMPLATES = ("digest.txt", "warning.txt", "cancelled.txt")
_SUBJECT = "subject:"
_LONGEST_NAME = 200


def default_template(name: str) -> str:
    return (files("fallow.report") / "templates" / f"mail-{name}").read_text()


def worded(letter: Letter, folder: str | None, job_page: Callable[[str], str | None]) -> tuple[str, str]:
    """The subject and the body, by the operator's template if `folder` has one. `job_page` gives a job's link."""
    name = f"{letter.kind}.txt"
    if folder and not Path(folder).is_dir():
        raise InputError(f"the templates' folder {folder} does not exist. Make it with --write-templates {folder}.")
    path = Path(folder, name) if folder and Path(folder, name).exists() else None
    try:
        source = as_text(path.read_bytes(), "backslashreplace") if path else default_template(name)
        template = templates(SandboxedEnvironment).from_string(source)
        text = template.render(_inert({"user": letter.user, **letter.values}), job_page=job_page)
    except (TemplateError, OSError, TypeError, ValueError, ArithmeticError) as error:
        line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise InputError(f"{path or name}{line}: {error}. Nothing was sent.") from error
    first, _, body = text.lstrip().partition("\n")
    if not first.lower().startswith(_SUBJECT):
        raise InputError(f"{path or name}: the first line must be `Subject: ...`. Nothing was sent.")
    # A header's parser would decode an encoded word, and with it any line break inside.
    return " ".join(first[len(_SUBJECT) :].split()).replace("=?", "= ?"), body.strip("\n") + "\n"


def as_message(subject: str, body: str, address: str, settings: Notifying, now: datetime) -> EmailMessage:
    message = EmailMessage()
    headers = {
        "From": settings.sender,
        "To": address,
        "Reply-To": settings.reply_to,
        "Subject": subject,
        "Date": format_datetime(now),
        "Message-ID": make_msgid(domain=str(settings.sender).rpartition("@")[2]),
        "Auto-Submitted": "auto-generated",
    }
    for name, value in headers.items():
        if value:
            message[name] = value
    message.set_content(body, cte="quoted-printable")
    return message


def _inert(value: Any, key: str = "") -> Any:
    """Escapes control characters in a template's values, so that none can end the subject line or start a header."""
    if isinstance(value, dict):
        return {name: _inert(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_inert(item) for item in value]
    return printable(value[:_LONGEST_NAME] if key == "name" else value) if isinstance(value, str) else value
