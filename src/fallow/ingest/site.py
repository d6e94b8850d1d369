"""The site's Slurm configuration, from the files that the caller names, the source itself, or live Slurm."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from fallow.formats.cluster.reservations import read_reservations
from fallow.formats.cluster.sacctmgr import is_listing, lists_reservations, read_listing
from fallow.formats.cluster.slurm_settings import is_settings, read_settings
from fallow.formats.cluster.sshare import read_usage
from fallow.formats.cluster.submit_module import is_module, module_listing, read_module
from fallow.formats.collection import (
    ASSOCIATIONS,
    CONFIG,
    MODULE,
    NODES,
    OPEN_RESERVATIONS,
    PARTITIONS,
    QOS,
    RESERVATIONS,
    SHARES,
    SNAPSHOT_TIME,
    time_of,
)
from fallow.formats.text.files import decode, read_text
from fallow.ingest.inputs import Inputs
from fallow.ingest.live import ask_configuration
from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.options import Filter
from fallow.model.reservation import Reservation
from fallow.model.units import time_zone
from fallow.slurm.scheduling import parse_version
from fallow.slurm.site import Site

_KINDS = (
    "slurm.conf, an intact fallow.lua, or the output of `scontrol show config`, `scontrol show partitions` or "
    "`sacctmgr -P show qos`"
)
_HINT = " A listing from sacctmgr needs -P, and its header."


def stated_site(inputs: Inputs, history: History, cluster: Cluster | None, before: datetime | None = None) -> Site:
    """The site's settings. Named files override the source's newest snapshot, or its newest from `before` a time."""
    latest = before.astimezone(UTC).strftime(SNAPSHOT_TIME) if before else max(history.snapshots, default="")
    recorded = snapshot_at(history.snapshots, latest)
    if not recorded:
        recorded = snapshot_at(history.snapshots, max(history.snapshots, default=""))
        if not recorded and cluster and cluster.origin == "slurm":
            recorded = {name: decode(content) for name, content in ask_configuration([]).items()}
        if before and recorded.get(CONFIG) and not inputs.slurm.files:
            raise InputError(
                "--compare needs the settings from before the change, and the source has only later ones. Give "
                "--slurm-config with the old slurm.conf."
            )
    return site_of(inputs, recorded, cluster)


def stated_usage(history: History, moment: int) -> tuple[int, pl.DataFrame] | None:
    """The time and the rows of the listing from sshare that is nearest to `moment`."""
    times = [taken for taken, files in history.snapshots.items() if SHARES in files]
    if not (taken := min(times, key=lambda taken: abs(time_of(taken) - moment), default=None)):
        return None
    return time_of(taken), read_usage(history.snapshots[taken][SHARES], Path(SHARES))


def site_of(inputs: Inputs, recorded: Mapping[str, str], cluster: Cluster | None) -> Site:
    named, options = inputs.listings, inputs.slurm
    modules = {path: module_listing(text) for path, text in named.items() if is_module(text)}
    named = {path: text for path, text in named.items() if path not in modules}
    for path, text in named.items():
        if not (is_listing(text) or is_settings(text)):
            raise InputError(f"--slurm-config: {path} is not {_KINDS}, `assoc` or `reservation`.{_HINT}")
    cluster_file = inputs.cluster.file or (inputs.settings.cluster if cluster and cluster.origin == "file" else None)
    if cluster_file and Path(cluster_file).is_file():
        named = {Path(cluster_file): read_text(cluster_file)} | named
    version = parse_version(options.version) if options.version else None
    texts = {Path(name): recorded[name] for name in (CONFIG, NODES, PARTITIONS) if name in recorded}
    settings = {path: text for path, text in named.items() if is_settings(text) and not is_listing(text)}
    site = read_settings(texts | settings, version)
    for path, text in (*((Path(name), recorded.get(name, "")) for name in (QOS, ASSOCIATIONS)), *named.items()):
        site = read_listing(site, text, path)
    path, listing = [(Path(MODULE), recorded.get(MODULE, "")), *modules.items()][-1]
    return replace(site, module=read_module(listing, path))


def stated_reservations(inputs: Inputs, history: History) -> tuple[Reservation, ...]:
    """The reservations in every snapshot, each of which lists its own period's, and in the named files."""
    found, name = list[Reservation](), history.cluster_name
    for taken, files in sorted(history.snapshots.items()):
        if lists_reservations(text := files.get(RESERVATIONS, "")):
            listed = read_reservations(
                text, Path(RESERVATIONS), ZoneInfo("UTC"), name, files.get(OPEN_RESERVATIONS, "")
            )
            # What lay ahead was only a plan.
            found += [replace(held, end=min(held.end, time_of(taken))) for held in listed]
    for path, text in inputs.listings.items():
        if lists_reservations(text):
            found += read_reservations(text, path, time_zone(inputs.reading.timezone), name)
    return tuple(held for held in {(held.name, held.start): held for held in found}.values() if held.start < held.end)


def account_parents(inputs: Inputs, history: History) -> dict[str, str]:
    """Each account's parent, by the last listing that has the account. Deleted accounts are only in older ones."""
    texts = [files.get(ASSOCIATIONS, "") for _, files in sorted(history.snapshots.items())]
    site = Site(lines={"clustername": history.cluster_name or ""})
    listings = [*((Path(ASSOCIATIONS), text) for text in _thinned(texts)), *inputs.listings.items()]
    rows = (row for path, text in listings for row in read_listing(site, text, path).associations)
    return {row.account: row.parent for row in rows if row.parent and not row.user}


def with_child_accounts(where: Filter, parents: Mapping[str, str]) -> Filter:
    accounts = dict.fromkeys(where.accounts)
    while more := [child for child, parent in parents.items() if parent in accounts and child not in accounts]:
        accounts |= dict.fromkeys(more)
    return replace(where, accounts=tuple(accounts))


def full_filter(inputs: Inputs, history: History) -> Filter:
    """The caller's filter, with the children of its accounts."""
    return (
        with_child_accounts(inputs.where, account_parents(inputs, history)) if inputs.where.accounts else inputs.where
    )


def _thinned(texts: list[str]) -> list[str]:
    """The distinct listings in order. Of hundreds, two dozen that include the latest, since each is slow to read."""
    distinct = list(dict.fromkeys(reversed(texts)))
    return distinct[:: 1 + len(distinct) // 24][::-1]


def snapshot_at(snapshots: Mapping[str, Mapping[str, str]], latest: str) -> dict[str, str]:
    """The newest file of each name up to `latest`."""
    newest = {name: taken for taken in sorted(snapshots) if taken <= latest for name in snapshots[taken]}
    # A snapshot without the module's file shows that the module was gone.
    if newest.get(MODULE) != newest.get(CONFIG):
        newest.pop(MODULE, None)
    return {name: snapshots[taken][name] for name, taken in newest.items()}
