"""fallow login"""

from typing import Annotated
from urllib.parse import urlencode

from typer import Argument

from fallow.cli.common.portal import ask_portal
from fallow.cli.common.printing import print_notices
from fallow.config import load_settings
from fallow.model.errors import InputError
from fallow.model.notices import Notice


def login(
    job: Annotated[str | None, Argument(metavar="JOB", help="Lead to this job's page.", show_default=False)] = None,
) -> None:
    """Print a link that signs you in to the site's portal."""
    if not (settings := load_settings().portal).address:
        raise InputError(
            "the settings name no portal. Set `url` under [portal], or start your own with `fallow serve`."
        )
    if code := ask_portal(settings, "link").output:
        print_notices(
            Notice("note", "This link signs you in. It works once, in the next 5 minutes. Keep it to yourself.")
        )
        print(f"{settings.address}sign-in?{urlencode({'code': code} | ({'job': job} if job else {}))}")
    else:
        print(settings.job_page(job, None) if job else settings.address)
