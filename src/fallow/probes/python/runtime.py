"""Finding CPython among the files that a process has mapped."""

import os
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

_FIRST_PAGE = re.compile(rb"^([0-9a-f]+)-\S+ \S+ 0+ \S+ (\d+) +(/.*)$", re.MULTILINE)
_MINOR = re.compile(rb"(?:python3\.|cpython-3)(\d+)")
_ELF_64_LITTLE, _LOAD, _DYNAMIC_SYMBOLS = b"\x7fELF\2\1", 1, 11


@dataclass(frozen=True)
class Runtime:
    """Addresses in the process. `minor` is None if the version cannot be told."""

    address: int
    code_type: int
    minor: int | None


@dataclass(frozen=True)
class _Symbols:
    """Distances from the file's first page."""

    runtime: int
    code_type: int
    minor: int | None


def find_runtime(pid: int) -> Runtime | None:
    """The interpreter is in the program itself, which is mapped first, or in libpython. May raise OSError."""
    maps = Path(f"/proc/{pid}/maps").read_bytes()
    for nth, (start, inode, path) in enumerate(_FIRST_PAGE.findall(maps)):
        if nth and not path.rpartition(b"/")[2].startswith((b"python", b"libpython")):
            continue
        file = Path(os.fsdecode(path))
        # In a container, the path may be another file's here.
        if not file.exists() or file.stat().st_ino != int(inode):
            file = Path(f"/proc/{pid}/root{file}")
        if symbols := _symbols_in(file, inode):
            # Before 3.11, only the names of its files give the version.
            named = _MINOR.search(path) or _MINOR.search(maps)
            minor = symbols.minor or (int(named[1]) if named else None)
            return Runtime(int(start, 16) + symbols.runtime, int(start, 16) + symbols.code_type, minor)
    return None


@lru_cache(maxsize=256)
def _symbols_in(path: Path, inode: bytes) -> _Symbols | None:
    try:
        with path.open("rb") as file:
            return _symbols(file.fileno())
    except (FileNotFoundError, struct.error, LookupError, ValueError):
        return None


def _symbols(file: int) -> _Symbols | None:
    head = os.pread(file, 64, 0)
    if not head.startswith(_ELF_64_LITTLE):
        return None
    segments_at, sections_at, segment_count, section_count = struct.unpack_from("32xQQ8xH2xH", head)
    segments = struct.iter_unpack("I4xQQ32x", os.pread(file, 56 * segment_count, segments_at))
    base = min(address - offset for kind, offset, address in segments if kind == _LOAD and not offset)
    sections = list(struct.iter_unpack("4xI8xQQQI20x", os.pread(file, 64 * section_count, sections_at)))
    *_, at, size, link = next((section for section in sections if section[0] == _DYNAMIC_SYMBOLS), sections[0])
    names = os.pread(file, sections[link][3], sections[link][2])
    if b"_PyRuntime\0" not in names:
        return None
    found = {
        names[name : names.index(0, name)]: (sections[section], address)
        for name, section, address in struct.iter_unpack("I2xHQ8x", os.pread(file, size, at))
        if 0 < section < len(sections)
    }
    minor = None
    if b"Py_Version" in found:
        (_, section_address, section_at, *_), address = found[b"Py_Version"]
        minor = os.pread(file, 4, section_at + address - section_address)[2]
    return _Symbols(found[b"_PyRuntime"][1] - base, found[b"PyCode_Type"][1] - base, minor)
