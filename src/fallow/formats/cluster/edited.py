"""A site after its operator's edit of slurm.conf or of a listing from sacctmgr."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fallow.formats.cluster.differences import differences
from fallow.formats.cluster.sacctmgr import (
    is_listing,
    listed_by_name,
    listed_rows,
    lists_reservations,
    name_of,
    read_listing,
)
from fallow.formats.cluster.slurm_conf import Entry, conf_entries
from fallow.formats.cluster.slurm_nodes import parse_slurm_nodes
from fallow.formats.cluster.slurm_settings import is_settings, read_settings
from fallow.model.cluster import Cluster
from fallow.model.errors import InputError
from fallow.model.notices import MAX_EXAMPLES
from fallow.slurm.edits import Edit
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.site import Site
from fallow.system.text import printable

_ADVICE = "Give today's with --slurm-config, or study a file from `fallow collect`."


@dataclass(frozen=True)
class EditedSite:
    """`edits` lead from today to it. `ignored` names those that the model cannot replay."""

    site: Site
    cluster: Cluster
    edits: tuple[Edit, ...]
    ignored: tuple[str, ...]


def read_edited(files: Mapping[Path, str], today: Site, cluster: Cluster, only: tuple[str, ...] = ()) -> EditedSite:
    """`cluster` is today's, of `only` those partitions if any are named."""
    site, hardware, kept = today, cluster, list[str]()
    whole = [path for path, text in files.items() if not is_listing(text) and _entries(text, path, "nodename")]
    if whole[1:]:
        raise InputError(
            f"--new-config: {whole[0]} and {whole[1]} each describe the whole cluster, so one would replace the other. "
            "Make both edits in one file, or compare the two with --scenarios."
        )
    for path, text in files.items():
        if lists_reservations(text) or not (is_listing(text) or is_settings(text)):
            raise InputError(f"--new-config: {path} is not slurm.conf, or `sacctmgr -P show qos` or `assoc`.")
        if is_listing(text):
            kept += _left_out(today, text, path)
            site = read_listing(site, text, path, is_edit=True)
        else:
            site, hardware = _with_settings(site, hardware, text, path)
    if only:
        own = {node.name for node in (*cluster.nodes, *hardware.within(only).nodes)}
        hardware = replace(hardware, nodes=tuple(node for node in hardware.nodes if node.name in own))
    spelled = {word.lower(): word for text in files.values() for word in re.findall(r"([A-Za-z_]+) *[=|\n]", text)}
    edits, ignored = differences((today, cluster), (site, hardware), spelled)
    if whole and today.is_from_scontrol:
        # scontrol spells and omits too much for its lines to stand in slurm.conf again.
        swap = Edit("slurm.conf", f"# Install {printable(whole[0].name)} as slurm.conf", "# Put back slurm.conf.before")
        edits = (*[swap] * any(edit.of == "slurm.conf" for edit in edits), *(e for e in edits if e.of != "slurm.conf"))
    return EditedSite(site, hardware, edits, (*ignored, *kept))


def _with_settings(site: Site, cluster: Cluster, text: str, path: Path) -> tuple[Site, Cluster]:
    read = read_settings({path: text}, site.version, site)
    if read.is_complete and not site.is_complete:
        raise InputError(f"--new-config: to tell what {path} changes, Fallow needs today's slurm.conf. {_ADVICE}")
    has_nodes = bool(_entries(text, path, "nodename"))
    for entry in _entries(text, path, "partitionname"):
        if not re.fullmatch(r"(?i)[0-9:-]*|infinite|unlimited", limit := entry.get("maxtime", "")):
            raise InputError(
                f"{path}: Slurm would refuse MaxTime={limit}. Write minutes, or a time such as 2-00:00:00."
            )
    if (has_nodes or read.partitions != site.partitions) and not (cluster.nodes and cluster.has_real_names):
        raise InputError(f"--new-config: to tell what {path} changes, Fallow needs today's nodes. Give --cluster FILE.")
    if has_nodes:
        cluster = replace(cluster, nodes=parse_slurm_nodes(text, path))
        _check_members(text, path)
        if site.partitions and not cluster.partitions:
            raise InputError(f"--new-config: {path} describes nodes, but no partitions. Give the whole slurm.conf.")
    else:
        cluster = _with_members(cluster, site, read, path)
    unmodelled = tuple(dict.fromkeys((*site.unmodelled, *read.unmodelled)))
    site = replace(site, scheduling=read.scheduling, lines=read.lines, partitions=read.partitions)
    return replace(site, unmodelled=unmodelled, node_lines=read.node_lines or site.node_lines), cluster


def _entries(text: str, path: Path, wanted: str) -> list[Entry]:
    return [entry for _, kind, entry in conf_entries(text, path) if kind == wanted]


def _check_members(text: str, path: Path) -> None:
    """A partition that lists a node without a line is an easy slip, and would look like no change."""
    known = {host for entry in _entries(text, path, "nodename") for host in expand_hosts(entry["nodename"])}
    known |= {entry["nodeset"] for entry in _entries(text, path, "nodeset")}
    for entry in _entries(text, path, "partitionname"):
        hosts = expand_hosts(",".join(entry.get("nodes", "").replace("(null)", "").split()))
        if unknown := [host for host in hosts if host not in known and host.upper() != "ALL" and "{" not in host]:
            raise InputError(
                f"{path}: the partition {entry['partitionname']} has {unknown[0]}, which no NodeName describes."
            )


def _with_members(cluster: Cluster, old: Site, new: Site, path: Path) -> Cluster:
    """Today's nodes, in the partitions that now list them."""
    names = {node.name for node in cluster.nodes}
    for name, partition in new.partitions.items():
        listed = partition.lines.get("nodes", "")
        if name in old.partitions and listed == old.partitions[name].lines.get("nodes", ""):
            continue
        try:
            members = names if listed.upper() == "ALL" else set(expand_hosts(listed))
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from error
        if unknown := sorted(members - names):
            raise InputError(f"--new-config: {path} names the unknown node {unknown[0]}. Give the whole slurm.conf.")
        nodes = (
            replace(
                node, partitions=(*(own for own in node.partitions if own != name), *[name] * (node.name in members))
            )
            for node in cluster.nodes
        )
        cluster = replace(cluster, nodes=tuple(node for node in nodes if node.partitions))
    return cluster


def _left_out(today: Site, text: str, path: Path) -> list[str]:
    """Names the rows that were deleted from a listing. One with only a few rows is taken to be an excerpt."""
    given = {name_of(row) for _, row in listed_rows(text, path)}
    known = {name for name in listed_by_name(today) if len(name) in map(len, given)}
    if given and not known:
        raise InputError(
            f"--new-config: to tell what {path} changes, Fallow needs the listing before the edit. {_ADVICE}"
        )
    gone = sorted(known - given) if 2 * len(known & given) >= len(known) else []
    names = ", ".join("/".join(filter(None, name)) for name in gone[:MAX_EXAMPLES])
    return [f"deleting {names}{' and more' * (len(gone) > MAX_EXAMPLES)}"] if gone else []
