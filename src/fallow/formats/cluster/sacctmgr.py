"""The tables of `sacctmgr -P show`, and the QOS and associations in them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fallow.formats.cluster.slurm_conf import time_limit
from fallow.formats.jobs.fields import plain
from fallow.model.errors import InputError
from fallow.model.units import MINUTE, parse_mib
from fallow.slurm.scheduling import MODELLED_TRES
from fallow.slurm.site import JOBS, Association, Caps, Limited, MoreCaps, Qos, Site, Unmodelled
from fallow.slurm.tres import parse_count

Row = Mapping[str, str]
_ALIASES = {
    "fairshare": "share",
    "parname": "parentname",
    "maxtresperuser": "maxtrespu",
    "maxjobsperuser": "maxjobspu",
    "maxtresperaccount": "maxtrespa",
    "maxjobsperaccount": "maxjobspa",
    "maxjobsaccrueperuser": "maxjobsaccruepu",
    "maxjobsaccrueperaccount": "maxjobsaccruepa",
    "minpriothres": "minpriothresh",
    "minpriothreshold": "minpriothresh",
    "mintresperjob": "mintres",
    "timestart": "start",
    "timeend": "end",
}
# Limits on a single job or on submitting are not here: every job in a log has passed them.
_UNMODELLED = ("UsageThres", "MinPrioThresh", "LimitFactor")
_MORE_CAPS: Mapping[str, tuple[Limited, Literal["total", "user", "account"]]] = {
    "grptresrunmins": ("run_minutes", "total"),
    "maxtresrunminspu": ("run_minutes", "user"),
    "maxtresrunminspa": ("run_minutes", "account"),
    "grptresmins": ("minutes", "total"),
    "grpjobsaccrue": ("accruing", "total"),
    "maxjobsaccrue": ("accruing", "user"),
    "maxjobsaccruepu": ("accruing", "user"),
    "maxjobsaccruepa": ("accruing", "account"),
}
_QOS_COLUMNS = {"priority", "usagefactor", "grptres", "grpjobs", "maxtrespu", "maxjobspu", "maxtrespa", "maxjobspa"}
_QOS_COLUMNS |= {"preempt", "preemptmode", "maxwall", *_MORE_CAPS}
MODELLED_COLUMNS = {*_QOS_COLUMNS, "flags", "gracetime", "preemptexempttime", "grpwall", "share", "maxjobs"}


def is_listing(text: str) -> bool:
    return _reader(_header(text)) is not None or lists_reservations(text)


def lists_reservations(text: str) -> bool:
    names = set(_header(text))
    return {"name", "start", "end"} <= names and bool(names & {"tres", "nodename"}) and not _is_of_jobs(names)


def listed_rows(text: str, path: Path) -> Iterator[tuple[int, Row]]:
    """Each row's line number, and its cells by lower-case column."""
    header, seen_header = _header(text), False
    for number, line in enumerate(text.split("\n"), 1):
        if _header(line) == header:
            seen_header = True
        elif seen_header and "|" in line and line.strip("| \t"):
            cells = [cell.strip() for cell in line.split("|")]
            if len(cells) != len(header):
                raise InputError(f"{path}, line {number}: {len(cells)} fields, where the header has {len(header)}.")
            yield number, dict(zip(header, cells, strict=True))


def read_listing(site: Site, text: str, path: Path, *, is_edit: bool = False) -> Site:
    """Returns `site` with the QOS or associations added, if the text lists any. An edit keeps the columns it lacks."""
    header = _header(text)
    if not (reader := _reader(header)):
        return site
    cluster = site.lines.get("clustername", "").lower()
    found, unmodelled, clusters = [], list(site.unmodelled), set(site.clusters)
    known = listed_by_name(site) if is_edit else {}
    for number, given in listed_rows(text, path):
        row = {**known.get(name_of(given), {}), **given}
        # Every cluster has a root account. A listing without one shows only a part of the database.
        if row.get("account") == "root" and row.get("cluster"):
            clusters.add(row["cluster"].lower())
        if cluster and row.get("cluster", cluster).lower() != cluster:
            continue
        lacking = [f"the limit {name}" for name in _UNMODELLED if row.get(name.lower())]
        try:
            found.append(reader(row, lacking))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from error
        unmodelled += [
            Unmodelled(text, "qos", row["name"].lower())
            if reader is _qos
            else Unmodelled(text, "account", row["account"])
            for text in lacking
        ]
    if reader is _association and "parentname" not in header and site.scheduling.weight_fair_share:
        unmodelled.append(Unmodelled("accounts within accounts (the listing has no ParentName)"))
    return replace(
        site,
        qos={**site.qos, **dict(item for item in found if isinstance(item, tuple))},
        associations=(*site.associations, *(item for item in found if isinstance(item, Association))),
        unmodelled=tuple(dict.fromkeys(unmodelled)),
        clusters=frozenset(clusters),
    )


def name_of(row: Row) -> tuple[str, ...]:
    """A QOS's name, or an association's account and user."""
    return (row["account"], row["user"]) if {"account", "user"} <= row.keys() else (row["name"].lower(),)


def listed_by_name(site: Site) -> dict[tuple[str, ...], Row]:
    listed = (*(qos.listed for qos in site.qos.values()), *(found.listed for found in site.associations))
    return {name_of(row): row for row in listed if row}


def _header(text: str) -> list[str]:
    first = next((line for line in text.split("\n") if "|" in line and not re.match(r"\s*[$#]|\[", line)), "")
    return [_ALIASES.get(plain(name), plain(name)) for name in first.split("|")]


def _is_of_jobs(names: set[str]) -> bool:
    return any(name.startswith(("job", "submit", "elapsed")) for name in names)


def _reader(header: list[str]) -> Callable[[Row, list[str]], object] | None:
    names = set(header)
    if _is_of_jobs(names):
        return None
    if {"account", "user"} <= names and names & {
        "share",
        "grptres",
        "grpjobs",
        "maxjobs",
        "parentname",
        "maxwall",
        *_MORE_CAPS,
    }:
        return _association
    return _qos if "name" in names and names & _QOS_COLUMNS else None


def _qos(row: Row, unmodelled: list[str]) -> tuple[str, Qos]:
    flags = _words(row.get("flags", ""))
    unmodelled += ["the QOS flag Relative"] * ("relative" in flags)
    factor = row.get("usagefactor") or "1"
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]*)?", factor):
        raise ValueError(f"the usage factor {factor!r} is not a number")
    # A relative QOS states its caps as percentages.
    capped = {} if "relative" in flags else row
    return row["name"].lower(), Qos(
        priority=parse_count(row.get("priority") or "0"),
        usage_factor=float(factor),
        total=_caps(capped, "grpjobs", "grptres", unmodelled),
        per_user=_caps(capped, "maxjobspu", "maxtrespu", unmodelled),
        per_account=_caps(capped, "maxjobspa", "maxtrespa", unmodelled),
        over_partition="overpartqos" in flags,
        listed=row,
        more_caps=_more_caps(capped, unmodelled),
        max_wall_s=time_limit(row.get("maxwall", "")),
        flags=flags,
        preempts=_words(row.get("preempt", "")),
        preempt_mode=_words(row.get("preemptmode", "")) - {"cluster"},
        grace_s=time_limit(row.get("gracetime", "")) or 0,
        exempt_s=time_limit(row.get("preemptexempttime", "")),
    )


def _association(row: Row, unmodelled: list[str]) -> Association:
    if row.get("partition"):
        unmodelled.append("associations for single partitions (each user and account counts as one)")
    shares = row.get("share") or "1"
    return Association(
        account=row["account"],
        user=row["user"] or None,
        parent=row.get("parentname") or None,
        shares=None if shares == "parent" else parse_count(shares),
        priority=parse_count(row.get("priority") or "0"),
        total=_caps(row, "grpjobs", "grptres", unmodelled),
        max_jobs=parse_count(row["maxjobs"]) if row.get("maxjobs") else None,
        listed=row,
        more_caps=_more_caps(row, unmodelled),
        max_wall_s=time_limit(row.get("maxwall", "")),
    )


def _words(text: str) -> frozenset[str]:
    return frozenset(filter(None, text.lower().split(",")))


def _more_caps(row: Row, unmodelled: list[str]) -> MoreCaps:
    found = {
        key: dict(_caps(row, *((column, "") if key[0] == "accruing" else ("", column)), unmodelled))
        for column, key in _MORE_CAPS.items()
        if row.get(column)
    }
    if wall_s := time_limit(row.get("grpwall", "")):
        found.setdefault(("minutes", "total"), {})[JOBS] = wall_s // MINUTE
    return found


def _caps(row: Row, jobs: str, tres: str, unmodelled: list[str]) -> Caps:
    caps = {JOBS: parse_count(row[jobs])} if row.get(jobs) else {}
    for item in filter(None, row.get(tres, "").lower().split(",")):
        name, _, amount = item.partition("=")
        if name in (*MODELLED_TRES, "billing") or name.startswith("gres/gpu:"):
            caps[name] = parse_mib(amount) if name == "mem" else parse_count(amount)
        else:
            unmodelled.append(f"limits on {name}")
    return caps
