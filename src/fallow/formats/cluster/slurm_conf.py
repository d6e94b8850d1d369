"""The Key=Value notation that slurm.conf and scontrol's listings share. The rules are those of Slurm's own parser."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from fallow.formats.text.files import read_text
from fallow.model.errors import InputError
from fallow.model.units import parse_duration

MAX_INCLUDE_DEPTH = 10
RECORDS = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname", "poweraction")
_WRITTEN = re.compile(r'\s*([\w.]+)\s*=\s*("[^"]*"|\S+)(?=\s|$)')
# scontrol prints empty values, and free text in which a key may come again.
_LISTED = re.compile(r'(?:^|\s)([A-Za-z_]+)=("[^"]*"|\S*)')
# `scontrol show config` puts spaces around the `=`, and its values may hold spaces.
_SPACED = re.compile(r"\s*([A-Za-z_]+)\s+=\s*(.*)")
_ONLY_LISTED = re.compile(r"\s(CPUTot|TotalCPUs)=")
# Slurm would refuse these on a line of their own, so indented lines that have one go on with the record above.
_ONLY_IN_RECORDS = re.compile(
    r"(?i)(^|\s)(CPUTot|CPUs|RealMemory|Gres|Partitions|State|TotalCPUs|Nodes|Allow(Groups|Accounts|Qos)|MaxTime|QOS"
    r"|Priority(Tier|JobFactor)|TRESBillingWeights|OverSubscribe)="
)
_INCLUDE = re.compile(r"(?i)\s*include\s+(\S+)")
Entry = dict[str, str]
Entries = Iterator[tuple[str, str, Entry]]


def conf_entries(text: str, path: Path) -> Entries:
    """Yields (location, kind, values by lower-case key). The kind is one of RECORDS, or "setting" for other lines."""
    return _Files(path.parent).entries(text, path, 0)


def includes_files(text: str) -> bool:
    return any(_INCLUDE.match(line) for _, line in _logical_lines(text))


def whole_number(name: str, text: str) -> int:
    """A number as C reads it, so `010` is 8 and `0x10` is 16. `2k` is 2048."""
    found = re.fullmatch(r"\+?(?:(0x[0-9a-f]{1,10})|(0[0-7]{0,12})|([1-9][0-9]{0,11}))(k?)", text.lower())
    if not found:
        raise ValueError(f"{name}={text} is not a whole number")
    digits = found[1] or found[2] or found[3]
    return int(digits, 16 if found[1] else 8 if found[2] else 10) * (1024 if found[4] else 1)


def time_limit(text: str) -> int | None:
    """Seconds, from minutes or from a time such as `2-12:00:00`. None for no limit."""
    return None if text.lower() in ("", "-1", "none", "infinite", "unlimited") else round(parse_duration(text))


@dataclass
class _Files:
    """A slurm.conf and the files that it includes."""

    folder: Path
    cluster_name: str | None = None

    def entries(self, text: str, path: Path, depth: int) -> Entries:
        lines, at = list(_logical_lines(text)), 0
        while at < len(lines):
            (number, line), at = lines[at], at + 1
            where = f"{path}, line {number}"
            if included := _INCLUDE.match(line):
                yield from self._included(included[1].strip('"'), path, where, depth)
            elif kind := _record_kind(line):
                following = (lines[nth][1] for nth in range(at, len(lines)))
                more = list(takewhile(lambda text: text[:1].isspace() and not _record_kind(text), following))
                more = more if any(map(_ONLY_IN_RECORDS.search, more)) else []
                at += len(more)
                is_listed = bool(more or _ONLY_LISTED.search(line))
                yield where, kind, {kind: ""} | (_listed(" ".join([line, *more])) if is_listed else _written(line))
            elif entry := _written(line):
                self.cluster_name = entry.get("clustername", self.cluster_name)
                yield where, "setting", entry

    def _included(self, name: str, within: Path, where: str, depth: int) -> Entries:
        if depth >= MAX_INCLUDE_DEPTH:
            raise InputError(f"{where}: Include lines nest more than {MAX_INCLUDE_DEPTH} deep.")
        if "*" in name:
            raise InputError(f"{where}: Slurm does not expand the * in {name}. Give each file an Include of its own.")
        if "%c" in name and not self.cluster_name:
            raise InputError(f"{where}: %c in {name} stands for the ClusterName, which must come first.")
        wanted = Path(name.replace("%c", (self.cluster_name or "").lower()))
        # In a copy of the site's files, a full path leads nowhere, and the file lies under slurm.conf's own folder.
        copies = (self.folder.joinpath(*wanted.parts[first:]) for first in range(1, len(wanted.parts)))
        # Slurm 22.05 looks beside the including file, and later versions beside slurm.conf.
        path = next((path for path in (self.folder / wanted, within.parent / wanted, *copies) if path.is_file()), None)
        if not path:
            advice = f"Copy it into {self.folder.absolute()}, or use scontrol's output."
            raise InputError(f"{where}: the included file {wanted} is not there. {advice}")
        return self.entries(read_text(path), path, depth + 1)


def _record_kind(line: str) -> str | None:
    key = re.match(r"\s*(\w+)\s*=", line)
    return key[1].lower() if key and key[1].lower() in RECORDS else None


def _written(line: str) -> Entry:
    """A line of slurm.conf or of `scontrol show config`. If a key comes twice, the later value holds."""
    if _WRITTEN.sub("", line).strip() and not _record_kind(line):
        spaced = _SPACED.fullmatch(line)
        return {spaced[1].lower(): spaced[2].strip('"')} if spaced else _listed(line)
    return {key.lower(): value.strip('"') for key, value in _WRITTEN.findall(re.sub(r"\\(.)", r"\1", line))}


def _listed(text: str) -> Entry:
    return {key.lower(): value.strip('"') for key, value in reversed(_LISTED.findall(text))}


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields (first line number, text), with comments removed and lines that end in a backslash joined."""
    joined, first = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        # In scontrol's one-line form, a # belongs to the kernel's version and starts no comment.
        line = (line if " CPUTot=" in line else re.sub(r"(\\.)|#.*", r"\1", line)).rstrip()
        first, goes_on = first or number, (len(line) - len(line.rstrip("\\"))) % 2
        joined += (line.lstrip() if joined.endswith(",") else line)[: -1 if goes_on else None]
        if not goes_on:
            yield first, joined
            joined, first = "", 0
