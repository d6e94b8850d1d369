"""Asking the site's portal, for a user to whom the store is closed."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime, time, tzinfo
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from fallow.cli.common.printing import print_notices
from fallow.config import load_settings
from fallow.config.portal import PortalSettings
from fallow.model.errors import FallowError, InputError
from fallow.model.notices import Notice
from fallow.model.options import Filter
from fallow.slurm.munge import credential_for
from fallow.store.access import MARKER

_TIMEOUT_S = 130


class Answer(msgspec.Struct):
    """What the command prints, and the pages that it writes."""

    output: str
    notices: list[Notice] = []
    pages: dict[str, str] = {}


class _Refusal(msgspec.Struct):
    error: str


class _NotFoundError(InputError):
    pass


def from_portal(command: str, sources: Sequence[Path | str] | None, **values: object) -> Answer | None:
    """The portal's answer, or None if the command should read its sources or ask Slurm itself."""
    settings = load_settings()
    named = {Path(os.path.realpath(source)) for source in sources or ()}
    store = Path(os.path.realpath(settings.store)) if settings.store else None
    if not settings.portal.url or named - {store} or (store and os.access(store / MARKER, os.R_OK)):
        return None
    try:
        return ask_portal(settings.portal, command, **values)
    except _NotFoundError:
        # Without a store, the command asks sacct, which also knows older jobs.
        if store:
            raise
        return None
    except InputError:
        raise
    except FallowError as error:
        print_notices(Notice("note", "The portal could not be used.", (str(error),)))
        return None


def ask_portal(settings: PortalSettings, command: str, **values: object) -> Answer:
    """Raises InputError if the portal finds fault with the question, and FallowError if it cannot be asked."""
    # Every command loads this module, and few need HTTP.
    import http.client
    import urllib.error
    import urllib.request

    asked = f"munge/{command}?{urlencode({k: v for k, v in values.items() if v is not None}, doseq=True)}"
    request = urllib.request.Request(f"{settings.address}{asked}")
    request.add_unredirected_header(
        "Authorization", f"Munge {credential_for(f'/{asked}', settings.user, settings.munge_socket)}"
    )
    # A proxy from the environment would carry a request for loopback over the network.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=_TIMEOUT_S) as reply:
            return msgspec.json.decode(reply.read(), type=Answer)
    except urllib.error.HTTPError as error:
        try:
            message = msgspec.json.decode(error.read(), type=_Refusal).error
        except msgspec.DecodeError:
            raise FallowError(f"{settings.address} answered {error.code} {error.reason}.") from error
        raise {400: InputError, 404: _NotFoundError}.get(error.code, FallowError)(message) from error
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        raise FallowError(f"cannot reach {settings.address}: {getattr(error, 'reason', error)}.") from error


def filter_values(where: Filter, zone: tzinfo | None = None) -> dict[str, object]:
    """With a `zone`, its midnights are sent as dates. Widened to days in UTC, two months would share a day."""

    def text(moment: datetime | None) -> str | None:
        if moment is None:
            return None
        local = moment.astimezone(zone or UTC)
        return (local.date() if local.time() == time() else local).isoformat()

    return {"since": text(where.since), "until": text(where.until), "cluster": where.cluster_name, **where.names}


def print_answer(answer: Answer) -> None:
    print_notices(*answer.notices)
    print(answer.output, end="")
