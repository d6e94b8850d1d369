"""The files that put the portal on a site: a unit, a proxy's configuration and the settings."""

import json
import re
import sys
from dataclasses import fields, replace
from pathlib import Path
from urllib.parse import urlsplit

from jinja2 import PackageLoader

from fallow.config import load_settings
from fallow.model.errors import InputError, attempting
from fallow.monitor.daemon.installation import for_systemd
from fallow.report.render.templating import templates
from fallow.system.access import PUBLIC
from fallow.system.files import write_text
from fallow.web.options import SOCKET, PortalOptions

FILES = ("fallow-portal.service", "fallow-nginx.conf", "fallow-settings.toml")
_CACHE, _PROXY_GROUP = Path("/var/cache/fallow-portal"), "www-data"


def write_portal_setup(
    folder: Path | str, store: Path | str | None = None, options: PortalOptions | None = None
) -> list[Path]:
    """Write a systemd unit that serves the store with MUNGE sign-in, nginx's part, and the settings for login nodes."""
    settings, options = load_settings(), options or PortalOptions(listen=SOCKET)
    if not (url := options.url or settings.portal.address):
        raise InputError("--write-setup needs the address that users will open, as in --url https://HOST/fallow/")
    if urlsplit(options.prometheus or "").password:
        raise InputError("anyone can read a unit. Take the password out of --prometheus, and give the service a token.")
    group = options.proxy_group or (_PROXY_GROUP if options.socket_path else None)
    options = replace(options, url=url, munge=True, proxy_group=group, cache=options.cache or _CACHE)
    path, named = options.socket_path, settings.store_folder(store).absolute()
    if not all(re.fullmatch(r"[\w./-]+", str(word), re.ASCII) for word in (path, group, settings.portal.user) if word):
        raise InputError("for --write-setup, the socket, its group and the user need names of letters, digits and ./_-")
    command = [sys.executable, "-P", "-m", "fallow", "serve", str(named), *_arguments(options)]
    values = {
        "command": " ".join(map(for_systemd, command)),
        "cache": for_systemd(str(options.cache and options.cache.absolute())),
        "options": options,
        "user": settings.portal.user,
        "prefix": urlsplit(url).path,
        "toml": lambda value: json.dumps(str(value), ensure_ascii=False),
        "store": named,
        "default_socket": SOCKET,
        "default_cache": _CACHE,
    }
    with attempting(f"make the folder {folder}"):
        Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder, name) for name in FILES if path or "nginx" not in name]
    environment = templates(loader=PackageLoader("fallow.web"), keep_trailing_newline=True)
    for own in paths:
        write_text(own, environment.get_template(own.name).render(values), PUBLIC)
    return paths


def _arguments(options: PortalOptions) -> list[str]:
    given = {field.name: getattr(options, field.name) for field in fields(options)}
    given |= {"listen": options.socket_path or options.listen}
    flags = {f"--{name.replace('_', '-')}": value for name, value in given.items() if value}
    return [
        flag if own is True else f"{flag}={own.absolute() if isinstance(own, Path) else own}"
        for flag, own in flags.items()
    ]
