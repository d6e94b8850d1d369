"""The files that ranks write. native/record.h has their layout."""

from dataclasses import dataclass
from enum import IntEnum
from os import fsdecode
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fallow.model.errors import InputError

VERSION, LENGTH_CLASSES, TIME_BINS, _PATH_BYTES = 2, 16, 256, 1024
_MAGIC = b"FALLOWMP"
# With more ranks than this, sampled collectives are thinned to the total that this many ranks would have.
_FULL_DETAIL_RANKS = 512


class Ending(IntEnum):
    RUNNING, FINISHED, ABORTED, EXITED = range(4)


class Nature(IntEnum):
    TRANSFER, WAIT, POLL, GATED_COLLECTIVE, COLLECTIVE = range(5)


def _integers(names: str) -> list[tuple[str, str]]:
    return [(name, "<i8") for name in names.split()]


HEADER = np.dtype(
    [
        ("magic", "S8"),
        *_integers("version rank size ending modules sites meetings"),
        ("node", "S72"),
        ("library", "S128"),
        *_integers("clock start end overlap off_core one_sided open_site open_since sleeps slept delay"),
        *_integers("trials trial_sum trial_squares open_time closed_time bin_shift"),
        ("waited", "<i8", TIME_BINS),
        ("in_collectives", "<i8", TIME_BINS),
        *_integers("cores controls control_squares slept_alone gating open_is_busy last_meeting"),
    ]
)
SITE = np.dtype(
    [
        ("call", "S32"),
        *_integers("nature module offset calls time waited"),
        ("counts", "<i8", LENGTH_CLASSES),
        ("lengths", "<i8", LENGTH_CLASSES),
        *_integers("busy sleepable"),
        ("callers", "<i8", (6, 2)),
    ]
)
_VERSION_1_HEADER_BYTES, _VERSION_1_SITE_BYTES = 4496, 336
MEETING = np.dtype([("id", "<u8"), *_integers("start end"), ("size", "<i4"), ("site", "<i2"), ("all_met", "<i2")])


@dataclass(frozen=True)
class RankRecord:
    """Times are nanoseconds on the node's own clock."""

    header: np.void
    modules: list[str]
    sites: NDArray[Any]
    meetings: NDArray[Any]

    def __getitem__(self, name: str) -> int:
        return int(self.header[name])

    def text(self, name: str) -> str:
        return " ".join(bytes(self.header[name]).decode(errors="backslashreplace").split())


def read_launches(folder: Path) -> list[list[RankRecord]]:
    """Each launch's rank records, the launch with the most rank time first. Damaged files are left out."""
    launches = [
        sorted(filter(None, map(_read, launch.glob("*.rank"))), key=lambda record: record["rank"])
        for launch in folder.glob("launch-*")
    ]
    return sorted(filter(None, launches), key=lambda ranks: -sum(rank["end"] - rank["start"] for rank in ranks))


def _read(path: Path) -> RankRecord | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if not data.startswith(_MAGIC) or len(data) < _VERSION_1_HEADER_BYTES:
        return None
    if (version := int.from_bytes(data[8:16], "little", signed=True)) > VERSION:
        raise InputError(f"{path} has format {version}, from a newer Fallow. Upgrade Fallow.")
    modules_at = _VERSION_1_HEADER_BYTES if version == 1 else HEADER.itemsize
    site_bytes = _VERSION_1_SITE_BYTES if version == 1 else SITE.itemsize
    header = np.frombuffer(data[:modules_at].ljust(HEADER.itemsize, b"\0"), HEADER).copy()[0]
    if version == 1:
        header["cores"] = 1
        # It made two trials of each closed block.
        for name in ("trials", "trial_sum", "trial_squares"):
            header[name] //= 2
    sites_at = modules_at + int(header["modules"]) * _PATH_BYTES
    meetings_at = sites_at + int(header["sites"]) * site_bytes
    if len(data) != meetings_at + int(header["meetings"]) * MEETING.itemsize or path.stem != str(header["rank"]):
        return None
    paths = (data[at : at + _PATH_BYTES] for at in range(modules_at, sites_at, _PATH_BYTES))
    padded = (data[at : at + site_bytes].ljust(SITE.itemsize, b"\0") for at in range(sites_at, meetings_at, site_bytes))
    meetings, sites = np.frombuffer(data, MEETING, offset=meetings_at), np.frombuffer(b"".join(padded), SITE)
    if not _is_possible(header, sites, meetings):
        return None
    modules = [fsdecode(path.partition(b"\0")[0]) for path in paths]
    return RankRecord(header, modules, sites, _thinned(meetings, int(header["size"])))


def _is_possible(header: np.void, sites: NDArray[Any], meetings: NDArray[Any]) -> bool:
    return bool(
        0 <= header["rank"] < header["size"]
        and all((sites[name] >= 0).all() for name in ("calls", "time", "waited", "counts", "lengths", "busy"))
        and all(name.isascii() for name in sites["call"])
        and ((meetings["site"] >= 0) & (meetings["site"] < len(sites))).all()
    )


def _thinned(meetings: NDArray[Any], ranks: int) -> NDArray[Any]:
    """Subsample meetings by the id's high bits, which the ranks' own sampling did not use. Rare sites keep all."""
    counts = np.bincount(meetings["site"])[meetings["site"]]
    share = np.maximum(_FULL_DETAIL_RANKS / ranks, 32 / np.maximum(counts, 1))
    return np.asarray(meetings[(meetings["id"] >> np.uint64(40)) < share * 2**24])
