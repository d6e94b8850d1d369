"""fallow serve"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fallow.cli.common.options import Store
from fallow.cli.common.progress import clear_progress
from fallow.model.errors import InputError
from fallow.web.options import DEFAULT_LISTEN, SOCKET, PortalOptions

_for_site = partial(Option, rich_help_panel="For a site")
_Text = str | None


def serve(
    source: Annotated[
        Path | None,
        Argument(metavar="STORE", help="Default: the configured store, else live Slurm.", show_default=False),
    ] = None,
    store: Store = None,
    demo: Annotated[bool, Option("--demo", help="Show the portal on a generated cluster.")] = False,
    listen: Annotated[
        _Text, Option(metavar="HOST:PORT", help=f"Or a port, or a Unix socket's path. Default: {DEFAULT_LISTEN}.")
    ] = None,
    prometheus: Annotated[_Text, Option(metavar="URL", help="Take live data from its dcgm-exporter series.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="Keep the index here, for a quick restart.")] = None,
    munge: Annotated[bool, _for_site("--munge", help="Let users sign in with `fallow login`.")] = False,
    user_header: Annotated[_Text, _for_site(metavar="NAME", help="The header in which a proxy names the user.")] = None,
    proxy_group: Annotated[_Text, _for_site(metavar="GROUP", help="The group that may open the socket.")] = None,
    url: Annotated[_Text, _for_site("--url", metavar="URL", help="The address that users open.")] = None,
    tls_cert: Annotated[Path | None, _for_site(metavar="FILE", help="Serve HTTPS with this certificate.")] = None,
    tls_key: Annotated[Path | None, _for_site(metavar="FILE", help="Its private key.")] = None,
    allow_plain_http: Annotated[
        bool, _for_site("--allow-plain-http", help="Listen beyond loopback without TLS, on a network that you trust.")
    ] = False,
    write_setup: Annotated[
        Path | None, _for_site(metavar="DIR", help="Do not run, but write a systemd unit and nginx's configuration.")
    ] = None,
) -> None:
    """Serve the portal: the GPUs now, jobs, usage, the report and what-if. Each user sees only their own jobs."""
    if source and store:
        raise InputError("the portal serves one store. Name it once.")
    if demo and write_setup:
        raise InputError("--write-setup is for a real store, not for --demo.")
    options = PortalOptions(
        listen=listen or (SOCKET if write_setup and not tls_cert else DEFAULT_LISTEN),
        url=url,
        munge=munge,
        user_header=user_header,
        proxy_group=proxy_group,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_plain_http=allow_plain_http,
        prometheus=prometheus,
        cache=cache,
    )
    if write_setup:
        from fallow.web.setup import write_portal_setup

        print(*(f"Wrote {path}" for path in write_portal_setup(write_setup, source or store, options)), sep="\n")
        return
    from fallow.web.server import print_links, serve_portal

    def announce(address: str, links: Mapping[str, str]) -> None:
        clear_progress()
        print_links(address, links)

    serve_portal(source or store, options, demo=demo, on_ready=announce)
