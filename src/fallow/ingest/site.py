"""The site's Slurm configuration, from the files that the caller names, the source itself, or live Slurm."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from fallow.formats.cluster.sacctmgr import is_listing, read_listing
from fallow.formats.cluster.slurm_settings import is_settings, parse_version, read_settings
from fallow.formats.collection import ASSOCIATIONS, CONFIG, NODES, PARTITIONS, QOS, RESERVATIONS, SNAPSHOT_TIME
from fallow.formats.text.files import decode, read_text
from fallow.ingest.inputs import Inputs
from fallow.ingest.live import ask_configuration
from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.jobs.history import History
from fallow.model.units import time_zone
from fallow.slurm.site import Site

_KINDS = "slurm.conf, or the output of `scontrol show config`, `scontrol show partitions` or `sacctmgr -P show qos`"
_HINT = " A listing from sacctmgr needs -P, and its header."


def stated_site(inputs: Inputs, history: History, cluster: Cluster | None, before: datetime | None = None) -> Site:
    """The site's settings. Named files override the source's newest snapshot, or its newest from `before` a time."""
    options = inputs.slurm
    latest = before.astimezone(UTC).strftime(SNAPSHOT_TIME) if before else max(history.snapshots, default="")
    recorded = _snapshot(history.snapshots, latest)
    if not recorded:
        recorded = _snapshot(history.snapshots, max(history.snapshots, default=""))
        if not recorded and cluster and cluster.origin == "slurm":
            recorded = {name: decode(content) for name, content in ask_configuration([]).items()}
        if before and recorded.get(CONFIG) and not options.files:
            raise InputError(
                "--compare needs the settings from before the change, and the source has only later ones. Give "
                "--slurm-config with the old slurm.conf."
            )
    named = {Path(file): read_text(file) for file in options.files}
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
    for name in (QOS, ASSOCIATIONS):
        if is_listing(recorded.get(name, "")):
            site = read_listing(site, recorded[name], Path(name), ZoneInfo("UTC"))
    # Each snapshot lists only the reservations of its own period.
    for files in history.snapshots.values():
        if is_listing(files.get(RESERVATIONS, "")):
            site = read_listing(site, files[RESERVATIONS], Path(RESERVATIONS), ZoneInfo("UTC"))
    for path, text in named.items():
        if is_listing(text):
            site = read_listing(site, text, path, time_zone(inputs.reading.timezone))
    return replace(site, reservations=tuple(sorted(site.reservations, key=lambda held: (held.start, held.tres))))


def _snapshot(snapshots: Mapping[str, Mapping[str, str]], latest: str) -> dict[str, str]:
    return {name: text for taken in sorted(snapshots) if taken <= latest for name, text in snapshots[taken].items()}
