"""The file that `fallow collect` writes: a zip of Slurm's own output, with a manifest."""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import msgspec
import polars as pl

from fallow.formats.cluster.slurm_nodes import parse_slurm_nodes
from fallow.formats.jobs.sacct import read_text_table
from fallow.formats.text.files import decode
from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.input_guards import decode_json
from fallow.model.jobs.history import History, combine
from fallow.model.jobs.table import TIME
from fallow.model.notices import Notice
from fallow.model.options import ReadOptions

FORMAT_VERSION = 1
SNAPSHOT_TIME = "%Y%m%dT%H%M%SZ"
MANIFEST = "fallow-collection.json"
JOBS, NODES, EVENTS, CONFIG = "sacct.txt", "scontrol-nodes.txt", "sacctmgr-events.txt", "scontrol-config.txt"
PARTITIONS, RESERVATIONS = "scontrol-partitions.txt", "sacctmgr-reservations.txt"
QOS, ASSOCIATIONS = "sacctmgr-qos.txt", "sacctmgr-associations.txt"
OPEN_RESERVATIONS, SIZES = "scontrol-reservations.txt", "sacctmgr-sizes.txt"
SHARES, MODULE = "sshare.txt", "fallow-module.txt"


class Manifest(msgspec.Struct, frozen=True):
    collected: datetime
    since: datetime
    until: datetime
    notices: tuple[Notice, ...]
    format_version: int = FORMAT_VERSION


def write_collection(stream: IO[bytes], manifest: Manifest, files: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
        for name, content in files.items():
            archive.writestr(name, content)


def read_collection(archive: zipfile.ZipFile, source: str) -> History:
    try:
        fields = decode_json(archive.read(MANIFEST), dict[str, object])
        if fields.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{source} has format version {fields.get('format_version')}. Upgrade Fallow to read it.")
        manifest = msgspec.convert(fields, Manifest)
    except msgspec.DecodeError as error:
        raise InputError(f"{source}: its manifest is damaged ({error}). Run `fallow collect` again.") from error
    # Names become file names in a store, so only plain ones count.
    names = [name for name in archive.namelist() if re.fullmatch(r"[a-z-]+\.txt", name)]
    return collected_history(manifest, {name: archive.read(name) for name in names}, source)


def collected_history(manifest: Manifest, files: Mapping[str, bytes], source: str) -> History:
    tables = [name for name in (JOBS, EVENTS) if files.get(name, b"").strip()]
    version = re.search(r"(?m)^SLURM_VERSION\s*=\s*([0-9]{2}\.[0-9]{2}(\.[0-9]+)?)", decode(files.get(CONFIG, b"")))
    options = ReadOptions(timezone="UTC", slurm_version=version[1] if version else None)
    parts = (read_text_table(files[name], source, options) for name in tables)
    history = combine([History(), *parts])
    collected = manifest.collected.astimezone(UTC)
    taken = collected.strftime(SNAPSHOT_TIME)
    snapshots = {taken: {name: decode(content) for name, content in files.items() if name not in (JOBS, EVENTS)}}
    return replace(
        history,
        outages=history.outages.with_columns(seen=pl.when(pl.col("end").is_null()).then(collected).cast(TIME)),
        cluster=latest_cluster(snapshots, source),
        covers=((int(manifest.since.timestamp()), int(manifest.until.timestamp())),),
        snapshots=snapshots,
        sources=(source,),
        notices=(*(replace(notice, source=source) for notice in manifest.notices), *history.notices),
    )


def latest_cluster(snapshots: Mapping[str, Mapping[str, str]], source: str) -> Cluster | None:
    listings = (snapshots[taken].get(NODES, "") for taken in sorted(snapshots, reverse=True))
    listing = next((text for text in listings if "NodeName=" in text), None)
    return Cluster("slurm", parse_slurm_nodes(listing, Path(source))) if listing else None


def configured_name(snapshot: Mapping[str, str]) -> str | None:
    found = re.search(r"(?m)^ClusterName\s*=\s*(\S+)", snapshot.get(CONFIG, ""))
    return found[1].lower() if found else None


def time_of(snapshot: str) -> int:
    """When a snapshot was taken, in Unix seconds. A folder with another name counts as the oldest."""
    try:
        return int(datetime.strptime(snapshot, SNAPSHOT_TIME).replace(tzinfo=UTC).timestamp())
    except ValueError:
        return 0
