"""The Key=Value notation that slurm.conf and scontrol's listings share."""

import re
from collections.abc import Iterator
from pathlib import Path

from fallow.formats.text.files import read_text
from fallow.model.errors import InputError

MAX_INCLUDE_DEPTH = 10
RECORDS = ("nodename", "partitionname", "nodeset")
_PAIR = re.compile(r'(?:^|\s)([A-Za-z_]+)=("[^"]*"|\S*)')
# `scontrol show config` puts spaces around the `=`, and its values may hold spaces. slurm.conf allows the same.
_SPACED = re.compile(r"\s*([A-Za-z_]+)\s+=\s*(.*)")
Entry = dict[str, str]


def conf_entries(text: str, path: Path, depth: int = 0) -> Iterator[tuple[str, str, Entry]]:
    """Yields (location, kind, values by lower-case key). The kind is one of RECORDS, or "setting" for other lines.

    Indented lines continue a record, as in scontrol's output.
    """
    current: tuple[str, str, Entry] | None = None
    for number, line in _logical_lines(text):
        where = f"{path}, line {number}"
        pairs = [(key.lower(), value.strip('"')) for key, value in _PAIR.findall(line)]
        opens = bool(pairs) and pairs[0][0] in RECORDS
        if current and (opens or (line and not line[0].isspace())):
            yield current
            current = None
        if opens:
            current = where, pairs[0][0], {}
        if current:
            for key, value in pairs:
                current[2].setdefault(key, value)
        elif included := re.match(r"(?i)\s*include\s+(\S+)", line):
            yield from _included(path.parent / included[1].strip('"'), where, depth)
        elif spaced := _SPACED.fullmatch(line):
            yield where, "setting", {spaced[1].lower(): spaced[2].strip('"')}
        elif pairs:
            yield where, "setting", dict(pairs)
    if current:
        yield current


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields (first line number, text), with comments removed and lines that end in a backslash joined."""
    joined, first = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        # In scontrol's one-line form, a # belongs to the kernel's version and starts no comment.
        line = (line if " CPUTot=" in line else re.sub(r"(?<!\\)#.*", "", line)).rstrip()
        first = first or number
        joined += (line.lstrip() if joined.endswith(",") else line).removesuffix("\\")
        if not line.endswith("\\"):
            yield first, joined
            joined, first = "", 0


def _included(path: Path, where: str, depth: int) -> Iterator[tuple[str, str, Entry]]:
    if depth >= MAX_INCLUDE_DEPTH:
        raise InputError(f"{where}: Include lines nest more than {MAX_INCLUDE_DEPTH} deep.")
    if not path.is_file():
        raise InputError(f"{where}: the included file {path} is not there. Copy it too, or use scontrol's output.")
    yield from conf_entries(read_text(path), path, depth + 1)
