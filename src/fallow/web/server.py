"""Running the portal."""

import errno
import gc
import grp
import os
import signal
import socket
import ssl
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn

from fallow.api.demo import save_live_demo
from fallow.api.store import import_history
from fallow.config import Settings, load_settings
from fallow.config.portal import PortalSettings
from fallow.demo.cluster import DEPARTMENTS
from fallow.model.errors import InputError, attempting
from fallow.monitor.attribution.processes import user_name
from fallow.portal.state import PortalState
from fallow.slurm.commands import installed
from fallow.store.folder import check_store
from fallow.system.locks import take_lock
from fallow.web.app import make_app
from fallow.web.identity import Identities
from fallow.web.options import PortalOptions

# Gets the portal's address, and the secret links by whom each is for.
Ready = Callable[[str, Mapping[str, str]], None]


def print_links(address: str, links: Mapping[str, str]) -> None:
    print(f"The portal listens on {address}", file=sys.stderr)
    for whom, link in links.items():
        print(f"{whom}:\n  {link}", flush=True)


def serve_portal(
    store: Path | str | None = None,
    options: PortalOptions | None = None,
    *,
    demo: bool = False,
    on_ready: Ready = print_links,
) -> None:
    """Serve the store until SIGINT or SIGTERM. Without a store, it serves what Slurm knows of the last 30 days."""
    options = options or PortalOptions()
    if demo and (store or options.is_for_site or options.prometheus or options.cache):
        raise InputError(
            "--demo makes its own data and users. Give it no store, --cache, --prometheus or way to sign in."
        )
    if options.munge and not installed("unmunge"):
        raise InputError("--munge needs MUNGE's `unmunge` on this machine.")
    _check_certificate(options)
    with _until_stopped(), _listening(options) as (listener, address), _cache_folder(options.cache) as cache:
        state, users = _demo_state(cache) if demo else _state(store, cache, options)
        identities = Identities(options, state.settings.portal)
        with state.running():
            config = uvicorn.Config(
                make_app(state, identities),
                ssl_certfile=options.tls_cert,
                ssl_keyfile=options.tls_key and str(options.tls_key),
                # A log of requests would hold the secret links.
                access_log=False,
                log_level="warning",
                lifespan="off",
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=3,
            )
            root = options.url or ("/" if options.socket_path else address)
            # A request gives up the interpreter's lock at each call to Polars, and must soon get it back.
            sys.setswitchinterval(0.0005)
            gc.freeze()
            on_ready(address, {whom: f"{root}?token={identities.keys.issue(user)}" for whom, user in users.items()})
            uvicorn.Server(config).run([listener])


def _state(store: Path | str | None, cache: Path, options: PortalOptions) -> tuple[PortalState, dict[str, str]]:
    """The state, and the users who get a secret link. A service's link would lie in its journal, so it prints none."""
    settings = load_settings()
    if not (named := store or settings.store):
        if not installed("sacct"):
            raise InputError("no store was named, and sacct is not on this machine. Name one, or try --demo.")
        import_history(store=(named := cache / "store"))
    if Path(named).is_file():
        raise InputError(
            f"{named} is a file, and the portal serves a store. Make one: fallow import {named} --store DIR"
        )
    check_store(Path(named))
    users = {} if options.is_for_site else {"Open this link, and keep it secret": user_name(os.geteuid())}
    return PortalState(Path(named).absolute(), cache, settings, options.prometheus), users


def _demo_state(cache: Path) -> tuple[PortalState, dict[str, str]]:
    demo, coordinator = save_live_demo(cache / "store"), "coordinator"
    busiest = demo.history.jobs.filter(state="RUNNING").group_by("user").len().sort("len", "user")["user"][-1]
    settings = Settings(portal=PortalSettings(coordinators={DEPARTMENTS[0]: (coordinator,)}, operators=("operator",)))
    users = {"As an operator": "operator", "As an account's coordinator": coordinator, "As a user": busiest}
    return PortalState(cache / "store", cache, settings, look=demo.snapshot), users


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Makes SIGTERM leave as Ctrl-C does, through every clean-up."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


@contextmanager
def _cache_folder(named: Path | None) -> Iterator[Path]:
    if named is None:
        with tempfile.TemporaryDirectory(prefix="fallow-portal-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
        return
    with attempting(f"use {named} as the cache"):
        (own := named.absolute() / "portal").mkdir(0o700, parents=True, exist_ok=True)
        if own.is_symlink() or own.stat().st_uid != os.geteuid() or own.stat().st_mode & 0o077:
            raise InputError(f"{own} must be your own folder, with mode 700: it holds everybody's jobs.")
        lock = (own / "lock").open("a")
    with lock:
        if not take_lock(lock, own, wait=False):
            raise InputError(f"another portal uses the cache {named}. Give each its own.")
        yield own


def _check_certificate(options: PortalOptions) -> None:
    if options.tls_cert:
        with attempting(f"use the certificate {options.tls_cert}", "Give a PEM file, and its key with --tls-key."):
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.tls_cert, options.tls_key)


@contextmanager
def _listening(options: PortalOptions) -> Iterator[tuple[socket.socket, str]]:
    """The socket, and its address for people."""
    if path := options.socket_path:
        with _unix_socket(path, options.proxy_group) as listener:
            yield listener, str(path)
        return
    host, port = options.address
    with attempting(f"listen on {options.listen}", "Choose another port with --listen, or 0 for any."):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    shown = socket.getfqdn() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    with listener:
        yield listener, f"http{'s' * bool(options.tls_cert)}://{shown}:{listener.getsockname()[1]}/"


@contextmanager
def _unix_socket(path: Path, group: str | None) -> Iterator[socket.socket]:
    """Whoever can open it can name any user, so it takes no connection until its mode is set."""
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as probe:
        with attempting(f"listen on {path}"):
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
            listener.bind(str(path))
        try:
            path.chmod(0o660 if group else 0o600)
            if group:
                with attempting(f"give {path} to the group {group}", "The portal's user must be in that group."):
                    os.chown(path, -1, _group_id(group))
            listener.listen()
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise InputError(f"--proxy-group: there is no group {name!r}.") from None
